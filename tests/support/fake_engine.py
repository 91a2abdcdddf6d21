"""A fake Engine has no thread and no process. It passes the self-test, and leaves the rest to the test."""

from concurrent.futures import Future
from functools import partial

from workbench.engines.base import STOPPED
from workbench.engines.stream import OpenStreams
from workbench.types.errors import Failure, UnavailableError
from workbench.types.events import Accepted, Delta, Failed, Finished, Token, Usage
from workbench.types.options import LaunchOptions
from workbench.types.plan import Checkpoint, Plan
from workbench.types.records import EngineInfo
from workbench.types.requests import CompletionRequest

INFO = EngineInfo(engine="transformers", capabilities=frozenset({"steps"}), context=512)
DEATH = Failure.of(UnavailableError("The model's process was killed."))


def fake_plan(options=None, **fields):
    """Return a plan with room for four open requests."""
    sizes = {"max_batch": 2, "max_queue": 2, "max_step_tokens": 256}
    checkpoint, options = Checkpoint("m", "m"), LaunchOptions(**options or {})
    return Plan(**{"checkpoint": checkpoint, "engine": "transformers", "options": options} | sizes | fields)


def ask(service, prompt="Hi"):
    """Submit a request, and return its stream."""
    return service.submit(CompletionRequest(prompt=prompt))


def ending_of(stream):
    """Return a stream's finish reason or its failure's message. It is None while the stream is open."""
    if not stream.ended:
        return None
    last = stream.read(0)[-1]
    return last.failure.message if isinstance(last, Failed) else last.reason


class FakeEngine:
    """It notes its `requests` and `commands`. A request stays open until the test ends it.

    `load` is the EngineInfo that it loads with, the error that loading fails with, or None for a load that
    never ends. `self_test` is "passes", "hangs", or the Failure that its requests get.
    """

    pid = None

    def __init__(self, plan=None, load=INFO, self_test="passes"):
        self.plan, self._self_test = plan, self_test
        self.requests, self.commands = [], []
        self.is_closed = self.has_logged_stacks = False
        self._streams = OpenStreams()
        self.loaded = Future()
        if isinstance(load, Exception):
            self.loaded.set_exception(load)
        elif load:
            self.loaded.set_result(load)

    @property
    def failure(self):
        return self._streams.failure

    def submit(self, request):
        stream = self._streams.open(request.id, partial(self.finish, request, "cancelled"))
        if request.origin != "trial":
            self.requests.append(request)
        elif self._self_test == "passes":
            self.write(request, "one")
            self.finish(request)
        elif self._self_test != "hangs":
            self.put(request, Failed(self._self_test))
        return stream

    def send_command(self, command):
        self.commands.append(command)

    def log_stacks(self):
        self.has_logged_stacks = True

    def close(self):
        self.is_closed = True
        self._streams.close(STOPPED)
        if not self.loaded.done():
            self.loaded.set_exception(STOPPED.error())

    def put(self, request, event):
        if stream := self._streams.get(request.id):
            stream.put(event)

    def accept(self, request):
        self.put(request, Accepted(1))

    def write(self, request, text):
        self.put(request, Delta(text, [Token(7, text.encode())], 0.1))

    def finish(self, request, reason="length"):
        self.put(request, Finished(reason, Usage(1, 1)))

    def die(self):
        self._streams.close(DEATH)


class FakeFactory:
    """This starts a supervisor's engines, and keeps them. `upcoming` holds the arguments of the next ones."""

    def __init__(self, *upcoming):
        self.upcoming, self.engines = list(upcoming), []

    def __call__(self, plan, _telemetry):
        self.engines.append(FakeEngine(plan, **self.upcoming.pop(0) if self.upcoming else {}))
        return self.engines[-1]
