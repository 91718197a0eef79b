"""A rates record with made-up figures."""

from redkiln.app.rates.export import exported
from redkiln.app.rates.record import AdoptedKnob, Hardware, Model, Record, Run, Software

XTX_RECORD = Record(
    created="2026-01-02",
    hardware=Hardware(gpu="Radeon RX 7900 XTX", gfx="gfx1100", driver="6.18"),
    software=Software(engine="llamacpp", runtime="vulkan"),
    model=Model(name="Example-8B", quant="Q4_K_M", source="owner/Example-8B:Q4_K_M"),
    settings={"engine": "llamacpp", "kv_type": "q8_0"},
    chosen=("kv_type",),
    adopted=(
        AdoptedKnob(knob="kv-type", change={"kv_type": "q8_0"}, verdict="equivalent", kl_mean=0.0031, top1=0.957),
    ),
    runs=tuple(
        Run(tier=tier, prefill_tps=prefill + offset, decode_tps=decode + offset)
        for tier, prefill, decode in (("1K", 760.0, 120.0), ("4K", 1275.0, 110.0), ("32K", 1641.0, 70.0))
        for offset in (0, -2, 3)
    ),
)


def saved(record, folder, name="record.json"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(exported([record], "json"))
    return folder / name
