"""An error as a toast."""

from textual.dom import DOMNode

from redkiln.app.tui.keys.wording import in_app_words


def notify_error(node: DOMNode, error: Exception) -> None:
    node.app.notify(in_app_words(node, str(error)), severity="error", markup=False, timeout=15)
