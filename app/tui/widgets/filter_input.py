"""A search field above a list."""

from textual.widgets import Input


class FilterInput(Input):
    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Enter is for the screen, which acts on the list."""
        return action != "submit"
