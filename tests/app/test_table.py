from rich.cells import cell_len
from textual.app import App

from redkiln.app.tui.widgets.table import Column, Row, TableWithDetails, TextTable
from support.pilot import screen_text, until

COLUMNS = (Column("Model"), Column("Engine", is_spare=True), Column("Size", is_number=True))


class Tabled(App):
    def compose(self):
        self.list = TableWithDetails(COLUMNS)
        yield self.list


def rows(numbers, size="1 GiB"):
    return [Row(str(one), (f"model-{one}", "llama.cpp", size), (f"About {one}.",)) for one in numbers]


async def test_foreign_names_stay_text_and_keep_their_ends_and_the_columns():
    names = ["[/INST] [bold]x\x1b[2J", "通義千問" * 12 + ":Q4_K_M"]
    async with (app := Tabled()).run_test(size=(44, 10)) as pilot:
        app.list.show([Row(name, (name, "llama.cpp", "4.7 GiB"), (name,)) for name in names])
        await until(pilot, lambda: screen_text(app).count("[/INST] [bold]x␛[2J") == 2)
        heading, first, second = (line.rstrip() for line in screen_text(app).splitlines()[:3])
    assert heading.split() == ["Model", "Size"] and "…" in second and ":Q4_K_M" in second
    assert cell_len(heading) == cell_len(first) == cell_len(second) < 44


async def test_the_cursor_stays_on_its_row_and_in_view_while_a_long_list_changes():
    async with (app := Tabled()).run_test(size=(60, 20)) as pilot:
        app.list.show(rows(range(500)))
        await pilot.press("end", "up")
        await until(pilot, "About 498.")
        for changed in (rows(range(500), "2 GiB"), rows(range(-50, 500), "3 GiB"), rows(range(490, 500), "4 GiB")):
            app.list.show(changed)
            await until(pilot, f"model-498  llama.cpp  {changed[0].cells[2]}", timeout=10)
            assert app.list.current == "498"
        app.list.show(rows(range(3)))
        await until(pilot, "About 2.")
        app.list.show([])
        await until(pilot, lambda: not screen_text(app).strip())


async def test_a_tone_takes_its_colour_from_the_theme():
    def colour():
        segments = (one for strip in app.screen._compositor.render_strips() for one in strip if "fits" in one.text)
        return next((one.style.color.triplet.hex.upper() for one in segments), None)

    async with (app := App()).run_test() as pilot:
        await app.mount(table := TextTable([Column("Fit", is_toned=True)]))
        table.show([Row("a", ("first",)), Row("b", ("fits",), tone="success")])
        for app.theme in ("nord", "textual-light"):
            await pilot.pause()
            await until(pilot, lambda: colour() == app.get_css_variables()["text-success"].upper(), timeout=10)
