"""The `freeze` option: work on weights alone is done once, and again when the weights change.

On the CPU the host compares samples of the weights before each call. On a GPU a `Refresh` step does, and redoes the
work itself. It can redo only loops, so any other work that depends on a weight is left in the graph there.
"""

from __future__ import annotations

from dataclasses import astuple, replace

from ..cache.files import digest
from ..ir import domain
from ..ir.canonical import canonical
from ..ir.graph import Graph
from ..ir.keys import describe
from ..ir.steps import Call, Launch, Loop, Step, value_of
from ..ir.target import Target
from ..ir.view import ITEM_SIZES, Buffer, Role, Value, View, allocate, ceil_div, whole
from ..kernels.loops import refresh
from ..ops.refresh import ROW, Recipes, Refresh, TableForm
from ..passes.memory.weights import is_weight_step, split_off_weights
from ..runtime.fingerprints import make_table, most_samples
from ..runtime.shared_groups import shared_group


def _reached(steps: list[Step], values: set[Value]) -> list[Step]:
    """The steps that read or write these values, or what such steps write."""
    found: set[Step] = set()
    while more := {s for s in steps if s not in found and not values.isdisjoint((*s.reads(), *s.writes()))}:
        found |= more
        values = values.union(*(step.writes() for step in more))
    return [step for step in steps if step in found]


def _thaw(steps: list[Step]) -> None:
    for value in (value for step in steps for value in step.writes()):
        value.role = Role.TEMPORARY


def _groups(steps: list[Step]) -> list[list[Step]]:
    """Steps that are linked by what they write."""
    made = {value for step in steps for value in step.writes()}
    leader: dict[Value, Value] = {value: value for value in made}

    def find(value: Value) -> Value:
        while leader[value] is not value:
            value = leader[value]
        return value

    for step in steps:
        for value in made.intersection(step.reads()):
            leader[find(value)] = find(step.writes()[0])
    groups: dict[Value, list[Step]] = {}
    for step in steps:
        groups.setdefault(find(step.writes()[0]), []).append(step)
    return list(groups.values())


def _sharing_call(group: list[Step], sources: list[View], drafts: dict[Buffer, Buffer], rows: int) -> Call:
    """Gives the group's samples and buffers. Programs share it if its loops and their operands are all alike."""
    made = [
        buffer for buffer in dict.fromkeys(v for loop in group for v in loop.writes()) if isinstance(buffer, Buffer)
    ]
    numbers = {buffer: n for n, buffer in enumerate((*(view.buffer for view in sources), *made))}
    reads_only_weights = all(value in numbers for loop in group for value in loop.reads())
    recipe = digest(*(describe(loop, numbers) for loop in group)) if reads_only_weights else ""
    results = (allocate("int64", (rows * ROW * 2,)), *map(whole, made))
    arguments = (recipe, rows, sources, [whole(drafts[buffer]) for buffer in made])
    return Call("shared_group", shared_group, arguments, results, capturable=False)


def _refresh_steps(
    loops: list[Step], weights: dict[Value, View], drafts: dict[Buffer, Buffer]
) -> tuple[list[Step], Launch]:
    """Those that make the table, and the one that uses it. With `drafts`, the groups are shared."""
    recipes: dict[str, tuple[int, Loop]] = {}
    sampled, jobs, groups = [], [], _groups(loops)

    def job(loop: Loop) -> tuple[int, list[View]]:
        form = canonical(domain.simplify(loop))
        number, _ = recipes.setdefault(form.text, (len(recipes), form.step))
        return number, [View(buffer, (1,), (1,), start // ITEM_SIZES[buffer.dtype]) for buffer, start in form.sources]

    for group in groups:
        sampled.append([weights[v] for v in dict.fromkeys(v for step in group for v in step.reads()) if v in weights])
        jobs.append([job(loop) for loop in group if isinstance(loop, Loop)])
    rows = ceil_div(max(sum(most_samples(view.itemsize) for view in views) for views in sampled), ROW)
    most_operands = max(len(operands) for group in jobs for _, operands in group)
    form = TableForm(len(jobs), rows, len(loops), most_operands, samples_apart=bool(drafts))
    table = allocate("int64", (form.size,))
    step = Refresh(table, form, Recipes(tuple(loop for _, loop in recipes.values()), "\n".join(recipes)))
    sharing = [_sharing_call(*pair, drafts, rows) for pair in zip(groups, sampled, strict=True) if drafts]
    given = [call.results[:1] for call in sharing] or sampled
    fill = Call("make_table", make_table, (astuple(form), given, jobs), (table,), capturable=False)
    sample = Launch("sample", refresh.generate, replace(step, recipes=Recipes((), "")), {})
    return [*sharing, fill] if sharing else [fill, sample], Launch("refresh", refresh.generate, step, {})


def freeze(graph: Graph, target: Target, *, shapes_vary: bool) -> tuple[Graph, Graph]:
    """A graph that prepares the weights, and one that takes its results as further inputs."""
    if not target.is_gpu:
        return split_off_weights(graph)
    given = {value for value in graph.input_values() if value.static}
    changing = _reached([step for step in graph.steps if is_weight_step(step)], given)
    others = [step for step in changing if not (isinstance(step, Launch) and isinstance(step.op, Loop))]
    _thaw(_reached(changing, {value for step in others for value in step.writes()}))
    loops = [step.op for step in changing if isinstance(step, Launch) and is_weight_step(step)]
    early, late = split_off_weights(graph)
    if not loops:
        return early, late
    made = [value for value in dict.fromkeys(v for loop in loops for v in loop.writes()) if isinstance(value, Buffer)]
    weights = {value_of(view): view for view in graph.inputs if isinstance(view, View) and view.buffer in given}
    drafts = {buffer: replace(buffer) for buffer in made if shapes_vary}
    making, check = _refresh_steps(loops, weights, drafts)
    drafted = [step.map_views(lambda v: replace(v, buffer=drafts.get(v.buffer, v.buffer))) for step in early.steps]
    # A repair may need any of the early graph's buffers, so they all last.
    touched = dict.fromkeys(value for step in (*loops, *making, check) for value in (*step.reads(), *step.writes()))
    known = {*late.input_values(), *graph.constants, *drafts.values()}
    kept = [whole(value) for value in touched if isinstance(value, Buffer) and value not in known]
    return (
        replace(early, steps=(drafted if drafts else early.steps) + making, outputs=early.outputs + kept),
        replace(late, steps=[check, *late.steps], inputs=[*late.inputs, *kept]),
    )
