"""An answer, written into the running cell as it arrives."""

import time

from workbench.api.deployment import Deployment
from workbench.api.reply import Reply, summary
from workbench.api.stream import EventStream, Stream, reply_of, text_of
from workbench.kernel_ext.output import Interrupted
from workbench.render.live import LiveOutput
from workbench.render.markdown import reply_bundle
from workbench.render.page import in_notebook, printable
from workbench.types.events import Finished

_INTERVAL_S = 0.08


def stream_into_cell(events: EventStream, deployment: Deployment) -> Reply:
    output = LiveOutput() if in_notebook() else None
    try:
        if output and deployment.state != "ready":
            output.show(reply_bundle("", "loading the model…"))
        stream = Stream(events)
        if output:
            _repaint_until_ended(events, output)
        else:
            for piece in stream:
                print(printable(piece), end="", flush=True)
        return stream.reply
    except KeyboardInterrupt:
        events.cancel()
        raise Interrupted(Stream(events).reply) from None
    finally:
        seen = events.read(0, timeout=0)
        if not output:
            print()
        elif seen and isinstance(seen[-1], Finished):
            output.show(reply_bundle(text_of(seen), summary(reply_of(seen))))
        elif output.is_shown:  # it failed on the way
            output.show(reply_bundle(text_of(seen), "incomplete"))


def _repaint_until_ended(events: EventStream, output: LiveOutput) -> None:
    while not events.ended:
        started = time.perf_counter()
        text = text_of(events.read(0))
        output.show(reply_bundle(text, "writing…" if text else "reading the prompt…"))
        # A long reply takes a while to render, which must not take a core from the model.
        time.sleep(max(_INTERVAL_S, 5 * (time.perf_counter() - started)))
