"""Reads a chat template without running it."""

import re
from pathlib import Path


def read_template(text: str) -> str:
    """`text` is a file's name, or the template itself."""
    import jinja2

    if "{" not in text:
        try:
            text = Path(text).expanduser().read_text("utf-8-sig")
        except OSError as error:
            raise ValueError(f"{text[:200]} cannot be read: {error.strerror}") from None
        except UnicodeError:
            raise ValueError(f"{text[:200]} is not UTF-8 text") from None
    try:
        if "messages" not in template_variables(text):
            raise ValueError("is no chat template: it never reads `messages`")
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"is not valid Jinja, at line {error.lineno}: {error.message}") from None
    return text


def template_variables(source: str) -> set[str]:
    import jinja2.meta

    source = re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", source)  # transformers' own tag
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    return jinja2.meta.find_undeclared_variables(tree)
