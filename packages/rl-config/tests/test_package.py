import re
import subprocess
import sys
from pathlib import Path

from rl_config.reference import MARKER, with_reference

PACKAGE = Path(__file__).parents[1]


def test_the_table_of_keys_is_current():
    page = (PACKAGE.parents[1] / "docs/configuration.md").read_text(encoding="utf-8")
    assert page == with_reference(page), MARKER


def test_the_readme_example_runs_and_imports_nothing_heavy():
    code = re.search(r"```python\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)[1]
    probe = "import sys; print([name for name in ('torch', 'numpy', 'transformers') if name in sys.modules])"
    output = subprocess.check_output([sys.executable, "-c", code + probe], text=True)
    assert output.splitlines()[-2:] == [code.rpartition("# ")[2].strip(), "[]"]
