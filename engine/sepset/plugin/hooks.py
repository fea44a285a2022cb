"""The hook marker and the hook specifications."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from sepset.plugin.backends import Backend
    from sepset.plugin.formats import Format
    from sepset.plugin.learners import Learner
    from sepset.plugin.samplers import Sampler
    from sepset.plugin.structure import IndependenceTest, Score, Search

hookimpl = pluggy.HookimplMarker("sepset")
"""The decorator that marks a function or method as the implementation of a Sepset hook."""
_hookspec = pluggy.HookspecMarker("sepset")


class HookSpecifications:
    """The pluggy hook specifications. Each hook returns a list of objects to register."""

    @_hookspec
    def sepset_backends(self) -> list[Backend]:  # type: ignore[empty-body]
        """Return the plugin's backends."""

    @_hookspec
    def sepset_samplers(self) -> list[Sampler]:  # type: ignore[empty-body]
        """Return the plugin's samplers."""

    @_hookspec
    def sepset_learners(self) -> list[Learner]:  # type: ignore[empty-body]
        """Return the plugin's parameter learners."""

    @_hookspec
    def sepset_scores(self) -> list[Score]:  # type: ignore[empty-body]
        """Return the plugin's structure scores."""

    @_hookspec
    def sepset_independence_tests(self) -> list[IndependenceTest]:  # type: ignore[empty-body]
        """Return the plugin's conditional independence tests."""

    @_hookspec
    def sepset_searches(self) -> list[Search]:  # type: ignore[empty-body]
        """Return the plugin's structure searches."""

    @_hookspec
    def sepset_types(self) -> list[type]:  # type: ignore[empty-body]
        """Return the plugin's classes of models, conditional distributions and queries."""

    @_hookspec
    def sepset_text_features(self) -> list[type]:  # type: ignore[empty-body]
        """Return the plugin's `TextFeature` classes."""

    @_hookspec
    def sepset_pixel_features(self) -> list[type]:  # type: ignore[empty-body]
        """Return the plugin's `PixelFeature` classes."""

    @_hookspec
    def sepset_formats(self) -> list[Format]:  # type: ignore[empty-body]
        """Return the plugin's file formats."""
