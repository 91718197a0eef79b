"""Prompt lengths, as the community's tables name them."""

import re

from redkiln.engine.common.errors import RedkilnError

STANDARD_TIERS = ("1K", "4K", "32K", "64K", "128K", "262K")
TIER_PATTERN = r"^[1-9]\d{0,6}K?\Z"
GENERATED_TOKENS = 256
CLEAN_RUNS = 3
_MODEL_CARD_K = {"131K": 131_072, "262K": 262_144}  # model cards count these two in thousands


def tier_tokens(tier: str) -> int:
    return _MODEL_CARD_K.get(tier) or int(tier.removesuffix("K")) * (1024 if tier.endswith("K") else 1)


def tier_named(tokens: int) -> str:
    standard = {tier_tokens(tier): tier for tier in STANDARD_TIERS}
    return standard.get(tokens) or (str(tokens) if tokens % 1024 else f"{tokens // 1024}K")


def parse_tiers(text: str) -> list[str]:
    tiers = [part.strip().upper() for part in text.split(",")]
    for tier in tiers:
        if not re.match(TIER_PATTERN, tier, re.ASCII) or tier_tokens(tier) < 16:
            raise RedkilnError(f"{tier!r} is no tier.", "Give prompt lengths of 16 or more, such as --tiers 1K,4K,32K.")
    return [tier_named(tokens) for tokens in sorted(set(map(tier_tokens, tiers)))]
