"""An extension for Griffe, which shows the examples in docstrings as code."""

import re
from typing import Any

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: Any, **_: Any) -> None:
        if obj.docstring:
            text = obj.docstring.value
            obj.docstring.value = re.sub(
                r"^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", text, flags=re.M
            )
