"""Run the examples of each page that has figures, which saves them in the current directory."""

import re
from pathlib import Path

import matplotlib

matplotlib.use("Agg")
matplotlib.rcParams["savefig.dpi"] = 72

for page in sorted(Path(__file__).parent.glob("*.md")):
    text = page.read_text("utf-8")
    if "](figures/" in text:
        exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
