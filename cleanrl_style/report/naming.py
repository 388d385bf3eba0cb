"""The methods that --methods picks, under the names that --names gives them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

from cleanrl_style.errors import CommandError, require
from cleanrl_style.report.methods import Method, shared_changes
from cleanrl_style.report.result import Result

Named = dict[str, list[Method]]


def letters(label: str) -> str:
    return re.sub(r"(?<!\d)\s|\s(?!\d)|[(),]|(?<=[a-z\d])[-_](?=[a-z])|_", "", label.lower())


def find_methods(typed: str, methods: Sequence[Method], option: str) -> list[Method]:
    """The method that a user means, by its whole label or its label on the page. Or else all of that preset."""
    shared = shared_changes(methods)
    for spelling in str, letters:
        for method in methods:
            if spelling(typed) in (spelling(method.label()), spelling(method.label(omit=shared))):
                return [method]
    if variants := [method for method in methods if letters(typed) == letters(method.base)]:
        return variants
    known = ", ".join(repr(method.label(omit=shared)) for method in methods)
    raise CommandError(f"{option} {typed!r} is not one of {known}")


def named_methods(results: list[Result], typed: Sequence[str], names: Sequence[str]) -> Named:
    """Each name to show, in order, with its methods. Several may have one name if they share no task."""
    require(not names or len(names) == len(typed), "--names needs one name for each of --methods")
    require(all(map(str.strip, names)), "--names must not be empty")
    found = sorted({result.method for result in results}, key=lambda method: method.order)
    picks = [find_methods(label, found, "--methods") for label in typed] or [[method] for method in found]
    chosen = [method for pick in picks for method in pick]
    require(len(set(chosen)) == len(chosen), "--methods names a method twice")
    shared = shared_changes(chosen)
    labels = [pick[0].base if pick[1:] else pick[0].label(omit=shared) for pick in picks]

    named: Named = defaultdict(list)
    for name, pick in zip(names or labels, picks):
        named[name] += pick
    tasks = {method: {result.game for result in results if result.method == method} for method in chosen}
    for name, methods in named.items():
        for first, second in combinations(methods, 2):
            if both := ", ".join(sorted(tasks[first] & tasks[second])):
                pair = f"{first.label(omit=shared)!r} and {second.label(omit=shared)!r}"
                raise CommandError(f"--methods and --names make {name!r} of {pair}, which both have runs of {both}")
    return dict(named)


def joined(name: str, methods: Sequence[Method]) -> Method:
    """One method in place of those that have this name."""
    return replace(methods[0], joint_name=name) if methods[1:] else methods[0]
