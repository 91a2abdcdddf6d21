"""This module imitates what sets Colab and VS Code apart from JupyterLab: their messages and their themes."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.support.browser import Chat

DROP_THREADS = """
import threading
dropped, session = [], get_ipython().kernel.session
def send(stream, message, *args, send=session.send, **kwargs):
    if threading.current_thread().name.startswith("workbench"):
        return dropped.append(message)
    return send(stream, message, *args, **kwargs)
session.send = send
get_ipython().kernel.control_handlers = None"""

# Their widget managers define Jupyter's variables, in light colors whatever the theme.
_LIGHT_JUPYTER = "--jp-ui-font-color1: #000d; --jp-ui-font-color2: #0008; --jp-layout-color0: #fff;"
_VS_CODE = "--vscode-editor-foreground: {}; --vscode-editor-background: {};"
# The attributes of <html> and of <body>, the page's background and its variables.
THEMES = {
    "unmarked light": ("", "", "#fff", ""),
    "unmarked dark": ("", "", "#111", ""),
    "color-scheme dark": ("", "", "#111", "color-scheme: dark;"),
    "Colab light": ('theme="light"', "", "#fff", ""),
    "Colab dark": (
        'theme="dark"',
        "",
        "#383838",
        f"--colab-primary-surface-color: #383838; {_LIGHT_JUPYTER}",
    ),
    "VS Code light": ("", 'class="vscode-light"', "#fff", _VS_CODE.format("#3b3b3b", "#fff")),
    "VS Code dark": (
        "",
        'class="vscode-dark"',
        "#1f1f1f",
        _VS_CODE.format("#ccc", "#1f1f1f") + _LIGHT_JUPYTER,
    ),
    "VS Code high contrast, dark": ("", 'data-vscode-theme-kind="vscode-high-contrast"', "#000", ""),
}
_REPLY = "See [this](http://127.0.0.1/):\n```python\ndef f(): return 'a' + str(1)  # why\n```"
_LUMINANCE = """
const pixel = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
const luminance = (colors) => {
  for (const color of ["#fff", ...colors]) { pixel.fillStyle = color; pixel.fillRect(0, 0, 1, 1); }
  const linear = (v) => (v <= 10 ? v / 3294 : ((v / 255 + 0.055) / 1.055) ** 2.4);
  const [r, g, b] = [...pixel.getImageData(0, 0, 1, 1).data].map(linear);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b;
};
const behind = (el) => (el ? [...behind(el.parentElement), getComputedStyle(el).backgroundColor] : []);
"""


def showcase(folder):
    """Return the cells of a notebook that shows every panel, and the commonest other outputs."""
    return [
        "%load_ext workbench\nfrom tests.support import faults\n"
        f"%llm launch '{folder}' --engine scripted --in-kernel",
        f"faults.script({_REPLY!r}).start()\n%llm ask Hi\n%llm plan '{folder}' --engine scripted\n%llm list",
        "%llm chat\n%llm dashboard\n%llm inspect Hi\n%llm\n%llm serve --port 0",
    ]


def outputs_of(book):
    """Run the showcase, and return its outputs' HTML with our styles, and with none of JupyterLab's."""
    for index in range(3):
        book.run(index)
    Chat(book).ask("Hi")
    expect(book.page.locator(".wb-lanes")).to_contain_text("chat")
    return book.page.evaluate(
        """() => [
          ...[...document.head.querySelectorAll("style")].filter((el) => el.textContent.includes(".wb")),
          ...document.querySelectorAll(".wb"),
        ].map((el) => `<div style="margin-bottom: 12px">${el.outerHTML}</div>`).join("")"""
    )


@contextmanager
def themed(browser, theme, html):
    on_html, on_body, background, variables = THEMES[theme]
    page = browser.new_page(viewport={"width": 1000, "height": 800})
    style = f"<style>:root {{ {variables} }} body {{ background: {background} }}</style>"
    page.set_content(f"<!doctype html><html {on_html}>{style}<body {on_body}>{html}</body></html>")
    yield page
    page.close()


def faint_texts(page):
    """Return each visible text whose contrast with what lies behind it is below 4 to 1."""
    return page.evaluate(
        f"""() => {{ {_LUMINANCE}
        const hasText = (el) => [...el.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
        return [...document.querySelectorAll(".wb *")]
          .filter((el) => el.checkVisibility() && hasText(el))
          .flatMap((el) => {{
            const pair = [luminance(behind(el)), luminance([...behind(el), getComputedStyle(el).color])];
            const contrast = (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
            return contrast < 4 ? [`${{el.className}} ${{el.textContent}}: ${{contrast.toFixed(1)}}`] : [];
          }});
        }}"""
    )


def is_dark(page):
    return page.evaluate(
        f"() => {{ {_LUMINANCE} return luminance(behind(document.querySelector('.wb-panel'))) < 0.5 }}"
    )
