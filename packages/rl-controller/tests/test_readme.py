import re
from pathlib import Path


def test_the_examples_print_what_they_say(capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    example = "".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    exec(example, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", example)
