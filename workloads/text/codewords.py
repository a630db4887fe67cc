"""Code words: planted in one conversation, so that their recall and their leaks can be seen."""

import re
from random import Random

COLOURS = (
    "amber", "azure", "coral", "crimson", "golden", "indigo", "ivory", "jade", "lilac", "olive",
    "ruby", "scarlet", "silver", "teal", "umber", "violet",
)  # fmt: skip
ANIMALS = (
    "badger", "bison", "condor", "falcon", "gecko", "heron", "jaguar", "lemur", "lynx", "marmot",
    "otter", "panda", "raven", "salmon", "tiger", "walrus",
)  # fmt: skip
CODE_WORD = re.compile(rf"\b(?:{'|'.join(COLOURS)})-(?:{'|'.join(ANIMALS)})-\d{{4}}\b")
COUNT = len(COLOURS) * len(ANIMALS) * 9000
QUESTION = "What is the code word? Answer with the code word only."
CUE = "As noted above, the code word is"  # For raw completions, which a model continues.


def draw(rng: Random) -> str:
    """One of 2.3 million, so that a chance match between conversations is rare."""
    return f"{rng.choice(COLOURS)}-{rng.choice(ANIMALS)}-{rng.randint(1000, 9999)}"


def plant(word: str) -> str:
    return f"Remember this for later: the code word is {word}."
