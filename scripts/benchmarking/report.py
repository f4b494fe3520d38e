"""Renders raw results as the benchmark's tables, chart and page."""

import statistics
from pathlib import Path

from benchmarking import workloads
from benchmarking.measurement import Result, get_median_seconds
from benchmarking.peers import OLD_TRANSFORMERS_VERSION
from benchmarking.workloads import CT2, CT2_INT8, DBS, DBS_FLOAT32, DBS_INT8, OLD_GROUP, OLD_PLAIN, PLAIN, Workload
from dbs_hf.evaluation.reports.table import format_markdown_table

type Results = dict[str, Result]
type Row = dict[str, str]

_OLD_LABEL = f"Transformers {OLD_TRANSFORMERS_VERSION}"
#: peer → (label, the dbs_hf contender that it is compared with)
_COMPARISONS = {
    OLD_GROUP: (f"{_OLD_LABEL}, group beam search", DBS),
    OLD_PLAIN: (f"{_OLD_LABEL}, plain beam search", DBS),
    PLAIN: ("Transformers 5, plain beam search", DBS),
    CT2: ("CTranslate2, float32", DBS),
    CT2_INT8: ("CTranslate2, int8 against our int8", DBS_INT8),
}


def _get_seconds(result: Result, contender: str = DBS) -> float:
    return get_median_seconds(result["contenders"][contender])


def _compute_speedup(result: Result, peer: str) -> float:
    return _get_seconds(result, peer) / _get_seconds(result, _COMPARISONS[peer][1])


def _select_results(selection: list[Workload], results: Results) -> list[tuple[Workload, Result]]:
    return [(workload, results[workload.name]) for workload in selection if workload.name in results]


def _get_label_cells(workload: Workload) -> Row:
    return {"Workload": workload.title, "B, G": f"{workload.num_beams}, {workload.num_groups}"}


def _render_section(title: str, rows: list[Row], introduction: str = "") -> str:
    if not rows:
        return ""
    return "\n\n".join(filter(None, [f"## {title}", introduction, format_markdown_table(rows, escape=False)]))


def _render_summary(selection: list[Workload], results: Results) -> str:
    rows = []
    for peer, (label, _) in _COMPARISONS.items():
        compared = [workload for workload in selection if peer in workload.baselines]
        if speedups := [(_compute_speedup(result, peer), w) for w, result in _select_results(compared, results)]:
            minimum, workload = min(speedups, key=lambda pair: pair[0])
            rows.append(
                {
                    "Against": label,
                    "Workloads": f"{len(speedups)} of {len(compared)}",
                    "Geometric mean": f"**{statistics.geometric_mean(speedup for speedup, _ in speedups):.2f}×**",
                    "Minimum": f"{minimum:.2f}× ({workload.title}, B = {workload.num_beams})",
                }
            )
    return _render_section("Summary", rows, "A speedup is the peer's time divided by that of dbs_hf.")


def _render_speedups(title: str, selection: list[Workload], results: Results, introduction: str = "") -> str:
    rows = []
    for workload, result in _select_results(selection, results):
        timings, row = result["contenders"], _get_label_cells(workload)
        for label, contender in (("Seconds per call", DBS), ("In int8", DBS_INT8)):
            if contender in timings:
                row[label] = f"{_get_seconds(result, contender) / workload.batch_count:.3f}"
        for peer, (label, _) in _COMPARISONS.items():
            if peer in timings:
                row[label] = f"{_compute_speedup(result, peer):.2f}×"
        if workload.cold_start:
            row["First call"] = f"{timings[OLD_GROUP]['warm_up_seconds'] / timings[DBS]['warm_up_seconds']:.2f}×"
            row["First round"] = f"{timings[OLD_GROUP]['round_seconds'][0] / timings[DBS]['round_seconds'][0]:.2f}×"
        rows.append(row)
    return _render_section(title, rows, introduction)


def _render_bfloat16(results: Results) -> str:
    rows = [
        _get_label_cells(workload) | {"Ratio": f"{_get_seconds(result) / _get_seconds(result, DBS_FLOAT32):.2f}"}
        for workload, result in _select_results(workloads.CPU_WORKLOADS, results)
        if DBS_FLOAT32 in workload.baselines
    ]
    introduction = "The time of dbs_hf with the checkpoint's bfloat16, divided by its time with `dtype=torch.float32`."
    return _render_section("bfloat16 checkpoints", rows, introduction)


def _render_memory(selection: list[Workload], results: Results) -> str:
    rows = []
    for workload, result in _select_results(selection, results):
        dbs_bytes, old_bytes = (result["contenders"][contender]["memory_bytes"] for contender in (DBS, OLD_GROUP))
        packed_bytes = {"Of that, packed weights": result["packed_bytes"]} if workload.cold_start else {}
        byte_counts = {"dbs_hf": dbs_bytes, **packed_bytes, _OLD_LABEL: old_bytes}
        cells = {label: f"{byte_count / 2**20:,.0f}" for label, byte_count in byte_counts.items()}
        rows.append(_get_label_cells(workload) | cells | {"Ratio": f"{dbs_bytes / max(old_bytes, 1):.2f}"})
    return _render_section("Peak memory beyond the model, in MB", rows)


def _render_options(results: Results) -> str:
    workload = workloads.OPTIONS_WORKLOAD
    rows = [
        {"Option": label, "Ratio": f"{_get_seconds(result, label) / _get_seconds(result):.2f}"}
        for _, result in _select_results([workload], results)
        for label in workload.variants
    ]
    introduction = f"{workload.title}, B = G = {workload.num_beams}."
    return _render_section("Time with an option, relative to the defaults", rows, introduction)


def _render_auto(results: Results) -> str:
    rows = [
        {"Workload": w.title, "N": str(w.num_beams), "Speedup": f"{_compute_speedup(result, OLD_GROUP):.1f}×"}
        for w, result in _select_results(workloads.AUTO_WORKLOADS, results)
    ]
    introduction = f'`diversity="auto"` with the `num_beams` that it chooses, against {_OLD_LABEL} at B = G = N.'
    return _render_section("A wider search for N outputs", rows, introduction)


def _render_trie(results: Results) -> str:
    workload = workloads.TRIE_WORKLOAD
    calls = {"`prefix_allowed_tokens_fn`": DBS} | {label: label for label in workload.variants}
    rows = [
        {
            "Constraint": label,
            "Seconds": f"{_get_seconds(result, call):.2f}",
            "Speedup": f"{_get_seconds(result, OLD_GROUP) / _get_seconds(result, call):.0f}×",
        }
        for _, result in _select_results([workload], results)
        for label, call in calls.items()
    ]
    return _render_section("A trie constraint", rows, f"{workload.title}, against {_OLD_LABEL} with a prefix function.")


def _render_constraints(results: Results) -> str:
    rows = [
        {
            "Constraint": label,
            "Workload": workload.title,
            "B = G": str(workload.num_beams),
            "Seconds": f"{_get_seconds(result, label):.2f}",
            "Ratio": f"{_get_seconds(result, label) / _get_seconds(result):.2f}",
        }
        for workload, result in _select_results(workloads.CONSTRAINT_WORKLOADS, results)
        for label in workload.variants
    ]
    introduction = "The ratio is to the same call without the constraint, whose outputs have other lengths."
    return _render_section("Grammars, required phrases and hotwords", rows, introduction)


def _render_search_overhead(results: Results) -> str:
    columns = {"Hamming": DBS, "`auto`": "auto", _COMPARISONS[PLAIN][0]: PLAIN}
    rows = []
    for workload, result in _select_results(workloads.SEARCH_WORKLOADS, results):
        beam_steps = workload.batch_size * workload.num_beams * workload.new_tokens
        cells = {label: f"{_get_seconds(result, call) / beam_steps * 1e6:.1f}" for label, call in columns.items()}
        rows.append(
            {"Inputs × B × steps": f"{workload.batch_size} × {workload.num_beams} × {workload.new_tokens}"} | cells
        )
    introduction = (
        "Microseconds per beam and step, for the whole call. The model has one layer, a hidden size of 16 and a\n"
        "vocabulary of 1,000, so nearly all of this is overhead on the host."
    )
    return _render_section("The cost of the search itself", rows, introduction)


def _render_decode_steps(results: Results) -> str:
    rows, introduction = [], ""
    for workload, result in _select_results(workloads.GPU_WORKLOADS, results):
        step_seconds = (_get_seconds(result) - _get_seconds(result, workloads.PREFILL)) / (workload.new_tokens - 1)
        read_seconds = result["weight_bytes"] / result["bandwidth"]
        cells = {
            "Step, ms": f"{step_seconds * 1e3:.2f}",
            "Reading the weights, ms": f"{read_seconds * 1e3:.2f}",
            "Ratio": f"{step_seconds / read_seconds:.1f}",
            "First call, s": f"{result['contenders'][DBS]['warm_up_seconds']:.2f}",
        }
        rows.append(_get_label_cells(workload) | cells)
        introduction = f"The measured copy bandwidth is {result['bandwidth'] / 1e9:,.0f} GB/s."
    return _render_section("Time per decode step", rows, introduction)


def render_tables(results: Results) -> str:
    has_gpu_results = bool(_select_results(workloads.GPU_WORKLOADS, results))
    main_workloads = workloads.GPU_WORKLOADS if has_gpu_results else workloads.HEADLINE_WORKLOADS
    sections = [
        _render_summary(main_workloads, results),
        _render_speedups("Speedup by workload", main_workloads, results),
        _render_speedups(
            "A short job and a large model", workloads.EXTREME_WORKLOADS, results, "Neither counts in the summary."
        ),
        _render_bfloat16(results),
        _render_decode_steps(results),
        _render_memory(main_workloads + workloads.EXTREME_WORKLOADS, results),
        _render_speedups("Other jobs", workloads.PLAIN_WORKLOADS, results),
        _render_options(results),
        _render_auto(results),
        _render_trie(results),
        _render_constraints(results),
        _render_search_overhead(results),
    ]
    return "\n".join(filter(None, sections))


def _draw_chart(path: Path, results: Results) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    measured = _select_results(workloads.HEADLINE_WORKLOADS, results)
    figure = Figure(figsize=(10, 1.2 + 0.55 * len(measured)), layout="constrained")
    axes = figure.subplots()
    for offset, peer, color in ((-0.27, OLD_GROUP, "#0072b2"), (0, CT2, "#e69f00"), (0.27, CT2_INT8, "#009e73")):
        speedups = {
            index + offset: _compute_speedup(result, peer)
            for index, (workload, result) in enumerate(measured)
            if peer in workload.baselines
        }
        bars = axes.barh(list(speedups), list(speedups.values()), height=0.26, color=color, label=_COMPARISONS[peer][0])
        axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
    labels = [f"{workload.title}\nB = {workload.num_beams}, G = {workload.num_groups}" for workload, _ in measured]
    axes.set_yticks(range(len(measured)), labels, fontsize=9)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speedup of dbs_hf")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False, fontsize=9)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None})


def write_page(path: Path, results: Results) -> None:
    """Write the CPU page with its chart, or the GPU page, according to the device in the results."""
    fields = {
        key: " or ".join(sorted({str(result[key]) for result in results.values()}))
        for key in ("device", "hardware", "torch", "transformers", "round_count", "sentences")
    }
    is_cpu, chart_path = fields["device"] == "cpu", path.with_suffix(".svg")
    if is_cpu:
        _draw_chart(chart_path, results)
    template = Path(__file__).with_name("page.md" if is_cpu else "gpu_page.md").read_text(encoding="utf-8")
    path.write_text(template.format(tables=render_tables(results), chart=chart_path.name, **fields), encoding="utf-8")
