"""Finds the inputs of a model that can take generated tokens, and splits the model at one."""

from dataclasses import replace
from typing import Any

import keras
from keras import layers, tree

from keras_rnn.deploy.plan.actions import Action, Role
from keras_rnn.deploy.plan.frames import Tensors
from keras_rnn.deploy.plan.per_step import Proof, kind_of
from keras_rnn.deploy.plan.planning import Planner
from keras_rnn.deploy.plan.rewriting import pruned
from keras_rnn.layers.graph import Call, Graph, ModelValue, label, values_in
from keras_rnn.runtime.predictors import Feed

_SOME_SOURCE_LENGTH = 7
_ATTENTION = layers.Attention, layers.MultiHeadAttention, layers.GroupQueryAttention


def feed_of(graph: Graph, x: ModelValue) -> Feed | str:
    """Describes an input, or says why it cannot take the tokens that the model scores."""
    users = [one for call in graph.calls if x in call.inputs for one in call.layers]
    tables = [one.input_dim for one in users if isinstance(one, layers.Embedding)]
    has_tokens = "int" in x.dtype or x in graph.vocabulary_sizes()
    is_one_hot = len(x.shape) == 3 and x.shape[2] and not tables
    if not (is_one_hot or (len(x.shape) == 2 and has_tokens)) or x.dtype == "string":
        return (
            f"it takes {x.dtype} of the shape {x.shape}, and so neither tokens nor one-hot vectors"
        )
    # A layer may hold a table of positions too, which can be larger than that of the tokens.
    widths = [y.shape[-1] for y in graph.outputs]
    scored = [size for size in tables if any(_fits(width, size, False) for width in widths)]
    vocabulary = x.shape[2] if is_one_hot else max(scored or tables, default=None)

    reached, states = {x}, set[ModelValue]()
    for call in graph.calls:
        if reached.intersection(call.inputs):
            if _only_informs(call, reached):
                return (
                    f"it is an encoder's input, which {label(call.operation)} only consults. Feed "
                    "a decoder's input, or call the model itself if it has none"
                )
            reached.update(call.outputs)
            if isinstance(call.operation, layers.RNN):
                states.update(call.outputs[1:])
    outputs = [y for y in graph.outputs if y in reached - states and len(y.shape) in (2, 3)]
    fitting = [y for y in outputs if _fits(y.shape[-1], vocabulary, is_one_hot)]
    if not fitting:
        taken = f"{vocabulary} features" if is_one_hot else f"{vocabulary or 'any'} tokens"
        return (
            f"it takes {taken}, and the outputs have the shapes {[y.shape for y in graph.outputs]}."
            " One of them must have a score for each token, on its last axis"
        )
    # Hidden features may be as many as the scores, but other layers go on from them.
    used = {value for call in graph.calls for value in call.inputs}
    y = max(fitting, key=lambda y: (y.shape[-1], y not in used))
    # A model that hands its states from call to call sees all tokens, whatever one call takes.
    is_stateful = any(getattr(one, "stateful", False) for c in graph.calls for one in c.layers)
    carries = is_stateful or (graph.state_inputs() and states.intersection(graph.outputs))
    return Feed(
        graph.outputs.index(y),
        vocabulary,
        bool(is_one_hot),
        window=None if carries else x.shape[1],
        scores_each_step=len(y.shape) == 3 and y.shape[1] == x.shape[1],
        gives_probabilities=_gives_probabilities(graph, y),
    )


def _fits(width: int | None, vocabulary: int | None, is_one_hot: bool) -> bool:
    """Tokens for the padding or the start may have no score, but most must have one."""
    least = (vocabulary - 1 if is_one_hot else vocabulary // 2) if vocabulary else 1
    return max(least, 1) < (width or 0) <= (vocabulary or 2**31)


def _only_informs(call: Call, reached: set[ModelValue]) -> bool:
    """Returns whether the call gives steps that are not those of the values that were reached."""
    if isinstance(call.operation, (layers.RNN, *_ATTENTION)):
        return call.first not in reached
    return kind_of(call.operation) is layers.RepeatVector


def _gives_probabilities(graph: Graph, y: ModelValue) -> bool | None:
    layer = next((call.unwrapped[0] for call in graph.calls if y in call.outputs), None)
    activation = getattr(layer, "activation", None)
    if kind_of(layer) is layers.Dense and activation is keras.activations.linear:
        return False
    return activation in (keras.activations.softmax, keras.activations.sigmoid) or None


class Decoder:
    """A decoder has the actions that follow the fed input. The `encoder` has the other calls.

    It raises a ValueError unless each step's scores come at once, from that token and the states.
    """

    def __init__(self, graph: Graph, tokens: ModelValue, feed: Feed) -> None:
        self.tokens, self.scores = tokens, graph.outputs[feed.output]
        self.proof = Proof(pruned(replace(graph, outputs=[self.scores])), _SOME_SOURCE_LENGTH)
        planner = Planner(self.proof, [tokens], state_inputs=[])
        actions, self._paces = planner.schedule.actions, planner.schedule.paces
        if planner.finish()[0] or not planner.keeps_step:
            raise ValueError("Its scores do not come with each token.")
        self.encoder = [action.call for action in actions if self._is_encoding(action)]
        self.actions = [action for action in actions if not self._is_encoding(action)]
        self.inputs = [x for x in graph.inputs if x is not tokens]
        made = {*self.inputs, *(y for call in self.encoder for y in call.outputs)}
        taken = dict.fromkeys(
            x for action in self.actions for x in values_in(action.call.arguments)
        )
        self.encoded = [x for x in taken if x in made]
        self.states = [state for action in self.actions for state in action.states]
        self.next_states = [state for action in self.actions for state in action.next_states]

    def _is_encoding(self, action: Action) -> bool:
        return action.role is Role.FIXED and not self._paces.keys() & action.call.inputs

    def run(self, actions: list[Action], tensors: Tensors, count: int) -> None:
        """Adds the results of these actions, on so many tokens, to the tensors."""
        for action in actions:
            pace: Any = self._paces.get(action.call.first)
            results = action.run(action.call, tensors, count + (pace.past if pace else 0))
            made = action.call.outputs + action.next_states
            tensors.update(zip(made, tree.flatten(results), strict=True))
