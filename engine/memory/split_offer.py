"""Whether a PC's cards together would hold a model that none of them holds alone."""

from contextlib import suppress

from msgspec.structs import replace

from redkiln.engine.common.errors import RedkilnError
from redkiln.engine.gguf.header import Header
from redkiln.engine.hardware.detection import NO_GPU, detect_gpus
from redkiln.engine.hardware.placement import place
from redkiln.engine.memory.planner import Planner
from redkiln.engine.memory.split import card_rooms
from redkiln.engine.settings import Settings


def split_offer(header: Header, settings: Settings) -> str:
    """A sentence, or none. Ask before the load, while the cards are free."""
    is_by_hand = settings.gpu_layers is not None or settings.cpu_expert_layers is not None or settings.expert_cache
    if settings.is_split or settings.gpu in NO_GPU or is_by_hand:
        return ""
    cards = [str(index) for index, gpu in enumerate(detect_gpus()) if not gpu.integrated]
    if (
        len(cards) < 2
        or not _holds_whole(header, settings, cards)
        or any(_holds_whole(header, settings, [one]) for one in cards)
    ):
        return ""
    together = "both cards" if len(cards) == 2 else f"all {len(cards)} cards"
    return f"It fits on {together} together, with --set gpu={','.join(cards)}."


def _holds_whole(header: Header, settings: Settings, cards: list[str]) -> bool:
    settings = replace(settings, gpu=",".join(cards), engine="llamacpp", speculation="off", memory_check=True)
    with suppress(RedkilnError):
        placement = place(settings)
        rooms = card_rooms(placement.gpus, settings) if placement.others else ()
        choice = Planner(header, "llamacpp", placement.gpu, True, rooms).choose(settings, placement.preset)
        return not choice.offload and (choice.gpu_layers or 0) > header.hyperparameter("block_count", 0)
    return False
