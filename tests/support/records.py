"""What an engine records must add up, whichever runner and cache it has."""

import pytest

import workbench
from tests.support import arriving_together
from workbench.api.records.snapshots import History
from workbench.widgets.dashboard.kv_map import KvMap


def crowd(model):
    """Send requests that share a prefix and are preempted, in a cache of 320 tokens."""
    prompts = [f"{'All start alike, and then ' * 2}part {number}." for number in range(5)]
    with arriving_together(model, len(prompts)):
        streams = [model.stream(p, max_tokens=90, ignore_eos=True, logit_bias={70: 100}) for p in prompts]
    return [stream.reply for stream in streams]


class RecordsContract:
    """A subclass gives the fixture `crowded`: a model with 320 tokens of cache, after `crowd`."""

    def test_every_earlier_step_is_shown_as_the_engine_recorded_it(self, crowded):
        history, info = History(crowded._deployment), crowded._deployment.info
        num_shared, preempted = 0, {r.request_id for r in history.latest.requests if r.num_preemptions}
        for index, step in enumerate(history.latest.steps):
            snapshot = history[index]
            running = [r for r in snapshot.requests if r.phase in ("prefill", "decode")]
            kv_map = KvMap(snapshot, snapshot.blocks, info)
            counts = kv_map.view(None)["counts"]
            assert (len(running), counts["owned"] + counts["shared"]) == (step.num_requests, step.used_blocks)
            num_shared += counts["shared"]
            for record in running if index % 7 == 0 else ():
                trace, lit = snapshot.traces[record.request_id], kv_map.view(record)["highlighted"]
                if record.origin != "trial" and record.request_id not in preempted:
                    text = "".join(
                        kv_map.peek(cell)["text"]
                        for cell in sorted(lit, key=lambda c: snapshot.blocks[c].position)
                    )
                    assert text == b"".join(trace.prompt + trace.output[: record.completion_tokens]).decode()
        assert num_shared

    def test_phases_add_up_and_a_report_draws_them(self, crowded, tmp_path):
        frame = crowded.requests().query("origin == 'python'")
        parts = frame[["queued_s", "prefill_s", "decode_s", "preempted_s"]]
        assert parts.sum(axis=1).tolist() == pytest.approx(frame.latency_s.tolist(), abs=1e-4)
        assert ((frame.preempted_s > 0) == (frame.num_preemptions > 0)).all()
        assert frame.num_preemptions.sum() > 0

        figures = (report := crowded.report()).figures
        drawn = {f"{bar.name}_s": sum(bar.x) for bar in figures["timeline"].data}
        assert drawn == pytest.approx(parts.sum().to_dict())
        assert sum(figures["throughput"].data[0].y) == frame.completion_tokens.sum() == 450
        assert figures["latency"].data[0].x == pytest.approx(sorted(frame.first_token_s), abs=1e-5)
        page = report.save(tmp_path / "répo rt.html").read_text()
        assert ("All start alike" in page, "<script src" in page, page.count("Plotly.newPlot(  ")) == (
            False,
            False,
            5,
        )
        with pytest.raises(workbench.WorkbenchError, match="cannot be used"):
            report.save(tmp_path / "absent" / "report.html")
