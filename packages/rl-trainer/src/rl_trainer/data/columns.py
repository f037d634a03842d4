"""The names by which columns are found."""

import re
import unicodedata

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem", "instruction", "input", "query", "text")
# verl's comes first: such rows often keep the worked solution in another of these.
ANSWER_COLUMNS = (
    "reward_model.ground_truth",
    *("answer", "ground_truth", "final_answer", "expected_answer", "solution", "label", "target"),
)


def fold(name: object) -> str:
    """A column's name as a parameter would spell it: `Final Answer` is `final_answer`."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().lower()) or str(name)
