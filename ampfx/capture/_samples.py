"""A sample: the nodes of one traced call, kept so that a later call can be one node until it is expanded into them.

A call that uses a cache has a stretch of nodes up to each use. The cache's methods are traced anew for each repeat.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node, Proxy

from ampfx._torch.dynamo import guard_on, set_traced_modules, traced_modules, way_between
from ampfx._torch.fx import example_value, graph_input, modules_of_twin
from ampfx._torch.modes import symbolic_sizes
from ampfx._torch.side_effects import changes
from ampfx._torch.tensors import FakeTensor, expression_of, metadata_of, size_hint, storage_id
from ampfx._torch.traced_calls import NotRepeatableError, Reads, TracedCall
from ampfx._torch.variables import Variable, flatten, is_constant, is_unread, node_of, outer_node
from ampfx.capture._eager_rules import EagerRules
from ampfx.capture._expand import BODY, REPEAT, Repeat, copy_of_body, expand, repeated
from ampfx.capture._twins import Comparison, Plan, TwinGuard, plan_for


class Method(NamedTuple):
    """A method of one of a call's arguments."""

    place: int
    """That of the object, among the flat arguments."""
    name: str


Steps = Generator[tuple[Method | None, Any], Variable, None]
"""A repeat, which adds a node for each stretch. It yields each method with its arguments, and at last the result."""


class _Attribute(NamedTuple):
    """A constant of the module's that is only handed to a method, as a layer's place is to a cache."""

    variable: Variable


class _Stretch(NamedTuple):
    """Some of a call's nodes, and what they give to a method or to the caller."""

    nodes: list[Node]
    leaves: list[Any]
    """Each is a node, the place of an operand, an `_Attribute`, or the variable of a constant."""
    spec: Any
    outputs: dict[Node, tuple[FakeTensor, Any]]
    """Each with its fake value and its marks at that time, which later code may change."""
    method: Method | None = None
    modules: dict[str, Any] | None = None
    """Dynamo's stack of the modules' calls that the method's is in."""
    answer: tuple[Any, ...] = ()
    """The form of the method's result."""
    answered: tuple[Node, ...] = ()


def form_of(leaf: Variable, operands: dict[Node, Variable], size_of: Callable[[Any], Any] = expression_of) -> Any:
    """All of a tensor or a constant that can steer a trace, but for its marks. A new node is added to `operands`."""
    if is_unread(leaf):
        return leaf
    if (node := node_of(leaf)) is None:
        if not is_constant(leaf):
            raise NotRepeatableError
        return leaf.python_type(), leaf.as_python_constant()
    value = example_value(node)
    if type(value) not in (FakeTensor, torch.SymInt) or changes([leaf]):
        raise NotRepeatableError
    operands.setdefault(node, leaf)
    return list(operands).index(node), metadata_of(value, size_of) if isinstance(value, FakeTensor) else size_of(value)


def marks_of(nodes: Iterable[Node], rules: EagerRules) -> tuple[Any, ...]:
    return tuple(map(rules.marks_of, _tensors_of(nodes)))


def _tensors_of(nodes: Iterable[Node]) -> list[FakeTensor]:
    return [value for value in map(example_value, nodes) if isinstance(value, FakeTensor)]


def _form_of_answer(answer: Variable, given: list[Variable], rules: EagerRules) -> tuple[Any, dict[Node, Variable]]:
    """The form of a method's result in this call, and those of its nodes that the method was not given."""
    leaves, spec = flatten(answer)
    nodes: dict[Node, Variable] = dict.fromkeys(filter(None, map(node_of, given)))
    form = str(spec), *[form_of(each.realize(), nodes, size_hint) for each in leaves], marks_of(nodes, rules)
    return form, {node: variable for node, variable in nodes.items() if variable is not None}


class Recording:
    """A call that is being traced, and may become a sample."""

    def __init__(self, call: TracedCall, operands: list[Node], rules: EagerRules) -> None:
        self.call, self._operands, self._rules = call, operands, rules
        self._stretches: list[_Stretch] = []
        self._given: list[Variable] = []
        self._effects = self._effects_at_method = call.effects()
        """As they must be at the end: the call's own changes undone, and those of the methods kept."""

    def end_stretch(self, given: Variable, method: Method | None = None) -> Any:
        """At a method's call, or at the end. Gives what is handed over, in which no attribute can be read."""
        self._effects_at_method = self.call.effects()
        self._given, spec = flatten(given)
        leaves = list(map(self._leaf, self._given))
        values = {leaf: example_value(leaf) for leaf in leaves if isinstance(leaf, Node)}
        if not all(type(value) is FakeTensor for value in values.values()):
            raise NotRepeatableError
        outputs = {node: (_like(value), self._rules.marks_of(value)) for node, value in values.items()}
        self._stretches.append(_Stretch(self.call.take_nodes(), leaves, spec, outputs, method, traced_modules()))
        pairs = zip(leaves, self._given, strict=True)
        return spec.unflatten([each.peek_value() if isinstance(leaf, _Attribute) else each for leaf, each in pairs])

    def _leaf(self, variable: Variable) -> Any:
        if is_unread(variable):
            return _Attribute(variable) if self.call.is_attribute(variable.original_source()) else variable
        if (node := node_of(variable.realize())) is None and not is_constant(variable):
            raise NotRepeatableError
        return self._operands.index(node) if node in self._operands else node or variable

    def start_stretch(self, answer: Variable) -> None:
        """After a method's call, whose own nodes and effects are no part of the sample."""
        form, nodes = _form_of_answer(answer, [each.unwrap() for each in self._given], self._rules)
        self._stretches[-1] = self._stretches[-1]._replace(answer=form, answered=tuple(nodes))
        self.call.take_nodes()
        before, now = self._effects_at_method, self.call.effects()
        for each in before | now:
            if before.get(each) != now.get(each):
                if before.get(each) != self._effects.pop(each, None):
                    raise NotRepeatableError
                self._effects |= {each: now[each]} if each in now else {}

    def guard_on_attributes(self) -> None:
        """Those that methods were handed. Afterwards they would count as read by the module itself."""
        for leaf in (leaf for stretch in self._stretches for leaf in stretch.leaves if isinstance(leaf, _Attribute)):
            leaf.variable.realize()

    def finish(self, result: Variable, repeated: dict[int, Plan]) -> Sample:
        if self.call.effects() != self._effects:
            raise NotRepeatableError
        self.end_stretch(result)
        reads = Reads(self.call)
        own = [*self._operands, *reads.tensors.values()]
        shared = self._shared_nodes(own)
        if not set(self._operands).isdisjoint(reads.tensors.values()):  # A node does not show by which way it came.
            raise NotRepeatableError
        graph, proxies = self._copy([*own, *shared]), list(map(self.call.outer_proxy, shared))
        plan, marks = plan_for(self.call.module, reads, repeated), marks_of(self._operands, self._rules)
        return Sample(self.call, graph, self._stretches, proxies, reads, plan, marks, {})

    def _shared_nodes(self, own: list[Node]) -> list[Node]:
        """The older nodes that the call has read, besides its inputs. It raises if the rest cannot be copied."""
        nodes = [node for stretch in self._stretches for node in stretch.nodes]
        answered = [node for stretch in self._stretches for node in stretch.answered]
        read = [outer_node(each) for node in nodes for each in node.all_input_nodes]
        read += [node for stretch in self._stretches for node in stretch.outputs]
        known = {*nodes, *own, *answered}
        shared = [node for node in dict.fromkeys(read) if node not in known]
        are_answers_new = len(known) == len(nodes) + len(set(own)) + len(answered)
        # Dynamo would not know that a repeat's result shares the memory of an input.
        given = set(map(storage_id, _tensors_of((*own, *shared, *answered))))
        are_results_new = given.isdisjoint(map(storage_id, _tensors_of(self._stretches[-1].outputs)))
        if (
            are_answers_new
            and are_results_new
            and all(map(self._is_plain, nodes))
            and all(map(self._is_shared, shared))
        ):
            return shared
        raise NotRepeatableError

    def _copy(self, inputs: list[Node]) -> Graph:
        """Dynamo goes on editing its own nodes. An output ends each stretch, and its answers follow as inputs."""
        graph = Graph()
        copies = {node: graph.placeholder("given") for node in inputs}
        for stretch in self._stretches:
            for node in stretch.nodes:
                copies[node] = graph.node_copy(node, lambda each: copies[outer_node(each)])
                if node.op == "get_attr":
                    copies[node].meta[BODY] = copy_of_body(self.call.held_by(node))
            graph.output(tuple(copies[node] for node in stretch.outputs))
            copies.update((node, graph.placeholder("answer")) for node in stretch.answered)
        expand(graph)
        return graph

    def _is_plain(self, node: Node) -> bool:
        """Whether a copy of it would do: it is no constant of the trace, and gives no number that tensors decide."""
        if node.op == "get_attr":
            body = self.call.held_by(node)
            return isinstance(body, GraphModule) and all(map(self._is_plain, body.graph.nodes))
        value = example_value(node)
        is_dense = not isinstance(value, torch.Tensor) or (type(value) is FakeTensor and value.layout is torch.strided)
        return is_dense and not (isinstance(value, torch.SymFloat) or node.meta.get("unbacked_bindings"))

    def _is_shared(self, node: Node) -> bool:
        """Whether a twin would read this very node, which is no operand and not known as a tensor of the module."""
        found = graph_input(node)
        held = itertools.chain(self.call.module.parameters(), self.call.module.buffers())
        is_own = found is not None and (
            self.call.is_attribute(found.source) or any(found.value is each for each in held)
        )
        return not (is_own or isinstance(example_value(node), torch.SymFloat))


class Sample(NamedTuple):
    """A traced call that its module's twins can repeat."""

    call: TracedCall
    graph: Graph
    """Its first inputs are the operands, the module's tensors, and `shared`."""
    stretches: list[_Stretch]
    shared: list[Proxy]
    reads: Reads
    plan: Plan
    marks: tuple[Any, ...]
    """Those that the operands had after it."""
    guards: dict[Any, TwinGuard]
    """By the source of what holds its module and some twins."""

    def repeat(self, call: TracedCall, operands: dict[Node, Variable], rules: EagerRules) -> Steps:
        """Take the call's module as a twin, and guard on that."""
        found = Comparison(self.call.module, call.module, self.plan)
        if not found.are_twins or call.has_changed(found.compared):
            raise NotRepeatableError
        holder, tensors = call.holder_with(self.reads), call.tensors_like(self.reads)
        for own, other in zip(tensors, self.reads.tensors.values(), strict=True):
            if metadata_of(example_value(own.node)) != metadata_of(example_value(other)):
                raise NotRepeatableError
        if holder not in self.guards:
            self.guards[holder] = TwinGuard(self.plan, way_between(holder, self.call.source))
            guard_on(holder, self.guards[holder], "the modules that repeat a trace are alike")
        self.guards[holder].twins.append(way_between(holder, call.source))
        twins = {str(old): str(id(new)) for old, new in found.counterparts.items()}
        return self._steps(call, Repeat(self.graph, len(self.call.modules), twins, {}), operands, tensors, rules)

    def _steps(
        self, call: TracedCall, repeat: Repeat, operands: dict[Node, Variable], tensors: list[Proxy], rules: EagerRules
    ) -> Steps:
        inputs = [*(each.proxy for each in operands.values()), *tensors, *self.shared]
        for value, marks in zip(_tensors_of(operands), self.marks, strict=True):
            rules.set_marks(value, marks)
        for at, stretch in enumerate(self.stretches):
            values = [_like(value) for value, _ in stretch.outputs.values()]
            for value, (_, marks) in zip(values, stretch.outputs.values(), strict=True):
                rules.set_marks(value, marks)
            node, results = call.add_node(repeated, inputs, values)
            node.meta[REPEAT] = repeat, at
            found = dict([*zip(stretch.outputs, results, strict=True), *enumerate(operands.values())])
            given = [self._leaf_of(call, leaf, found) for leaf in stretch.leaves]
            set_traced_modules(call.modules | modules_of_twin(stretch.modules, repeat.depth, repeat.twins))
            answer = yield stretch.method, stretch.spec.unflatten(given)
            set_traced_modules(call.modules)
            form, nodes = _form_of_answer(answer, given, rules)
            if form != stretch.answer or not all(map(_have_equal_sizes, nodes, stretch.answered)):
                raise NotRepeatableError
            inputs = [each.proxy for each in nodes.values()]

    def _leaf_of(self, call: TracedCall, leaf: Any, results: dict[Any, Variable]) -> Variable:
        if isinstance(leaf, _Attribute):
            return call.attribute_like(self.reads, leaf.variable.source)
        return results.get(leaf, leaf)


def _have_equal_sizes(one: Node, other: Node) -> bool:
    """Dynamo gives each layer of a cache a length of its own. Asking makes them one, under a guard."""
    sizes = [
        (*each.shape, *each.stride()) if torch.is_tensor(each) else (each,) for each in map(example_value, (one, other))
    ]
    return sizes[0] == sizes[1]


def _like(value: FakeTensor) -> Any:
    """Not a leaf, since later code may write to it."""
    options: dict[str, Any] = {"dtype": value.dtype, "device": value.device}
    with value.fake_mode, symbolic_sizes(), torch.enable_grad():
        leaf = torch.empty((), requires_grad=value.requires_grad, **options)
        return torch.empty_strided(value.shape, value.stride(), **options).copy_(leaf)
