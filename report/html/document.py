"""What every HTML page shares: one script, which its content security policy names by hash."""

import base64
import hashlib

from forkwise.report.rendering import render_template


def render_page(template: str, /, **values: object) -> str:
    """Render a template that extends `page.html`."""
    script = render_template("viewer.js")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = render_template(template, script=script, script_hash=script_hash, **values)
    # A folder's name or a model's text may hold a lone surrogate, which UTF-8 cannot store.
    return page.encode(errors="replace").decode()
