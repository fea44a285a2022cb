"""The `sepset predict` command, which adds predictions to each row of a CSV file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import sepset as ss
from sepset.cli.arguments import (
    build_encoding_option,
    check_output_path,
    drop_unset_options,
    inference_options,
    load_object,
)
from sepset.cli.csv_files import (
    LOSSY_OPTIONS,
    csv_input_options,
    csv_output_option,
    read_input_cases,
    write_output_cases,
)
from sepset.cli.group import main
from sepset.data.cases import match_columns
from sepset.data.continuous_columns import as_float_array
from sepset.data.domain import Domain
from sepset.utils.names import NameMatcher, format_values, to_canonical_form

if TYPE_CHECKING:
    import pandas as pd


@main.command("predict")
@click.argument("source", metavar="MODEL")
@click.argument("cases_path", metavar="CASES")
@click.option("--target", "-t", "targets", multiple=True, metavar="NAME", help="A variable to predict. It may repeat.")
@csv_output_option
@click.option("--score", is_flag=True, help="Print the accuracy or error for each target, instead of the rows.")
@click.option("--allow-impossible", is_flag=True, help="Leave the predictions empty for rows of probability zero.")
@csv_input_options
@build_encoding_option("--model-encoding")
@inference_options
def predict_cases(
    source: str,
    cases_path: str,
    targets: tuple[str, ...],
    output_path: str | None,
    score: bool,
    allow_impossible: bool,
    **options: Any,
) -> None:
    """Add each row's prediction to a CSV file of CASES: the most probable label, and every label's probability.

    The column of a target is not used as evidence. MODEL may also be a saved classifier, which needs no --target.
    """
    import pandas as pd

    is_lossy = any(options[name] for name in LOSSY_OPTIONS)
    check_output_path(output_path, source, cases_path if is_lossy else None)
    model = load_object(source)
    input_frame = read_input_cases(cases_path, options, keeps_row_numbers=True)
    frame = input_frame.drop(columns="", errors="ignore")
    if hasattr(model, "target_"):
        predictions = {model.target_: _predict_with_classifier(model, frame, targets)}
        labels = {model.target_: pd.Index(model.classes_).tolist()}
    elif not isinstance(model, ss.Model):
        raise click.ClickException(f"{source!r} holds a {type(model).__name__}, not a model or a classifier.")
    elif not targets:
        raise click.UsageError(
            f"Name a variable to predict with --target. The variables are {format_values(model.variables)}."
        )
    else:
        inference = ss.infer(model, **drop_unset_options(options))
        target_names = [model.variables[index] for index in model.domain.get_indices(targets)]
        predictions = {name: _predict_with_model(inference, frame, name, allow_impossible) for name in target_names}
        labels = dict(model.states)
    if score:
        lines = [_format_score(frame, name, prediction, labels.get(name)) for name, prediction in predictions.items()]
        click.echo("\n".join(lines))
    if output_path or not score:
        # Columns that an earlier run has added are replaced.
        stale_columns = [name for prediction in predictions.values() for name in prediction if name in frame]
        output_frame = pd.concat([input_frame.drop(columns=stale_columns), *predictions.values()], axis=1)
        write_output_cases(output_frame, output_path)


def _predict_with_model(
    inference: ss.Inference, frame: pd.DataFrame, target: Any, allow_impossible: bool
) -> pd.DataFrame:
    """Return the output columns for `target`."""
    posteriors = inference.predict_proba(frame, target, impossible="nan")
    impossible_rows = posteriors.index[posteriors.iloc[:, 0].isna()].tolist()
    if impossible_rows and not allow_impossible:
        raise click.ClickException(
            f"These rows have probability zero under the model: {format_values(impossible_rows)}. "
            "Correct them, or pass --allow-impossible to leave their predictions empty."
        )
    if target in inference.model.states:
        return _build_prediction_columns(target, posteriors)
    return posteriors.add_suffix(f" of {target}")


def _predict_with_classifier(classifier: Any, frame: pd.DataFrame, targets: tuple[str, ...]) -> pd.DataFrame:
    """Return the output columns for the target of `classifier`."""
    import pandas as pd

    target_name = classifier.target_
    feature_names = getattr(classifier, "feature_names_in_", None)
    if any(to_canonical_form(target) != to_canonical_form(target_name) for target in targets):
        raise click.UsageError(f"This classifier predicts {target_name!r}. Omit --target.")
    if feature_names is None:  # It was fitted to an array, so columns are matched by index.
        if frame.shape[1] != classifier.n_features_in_:
            raise click.ClickException(
                f"The file has {frame.shape[1]} columns, but the classifier was fitted to an array of "
                f"{classifier.n_features_in_}. Give exactly those, in order."
            )
        X = frame.set_axis(range(frame.shape[1]), axis=1)
    else:
        domain = Domain(dict.fromkeys([*feature_names, target_name], ()))
        column_indices = match_columns(domain, list(frame), ignored_index=len(feature_names))
        feature_columns = {
            name: frame.iloc[:, column_indices[feature_index]] if feature_index in column_indices else None
            for feature_index, name in enumerate(feature_names)
        }
        X = pd.DataFrame(feature_columns)
    probabilities = pd.DataFrame(classifier.predict_proba(X), frame.index, classifier.classes_)
    return _build_prediction_columns(target_name, probabilities)


def _build_prediction_columns(target: Any, probabilities: pd.DataFrame) -> pd.DataFrame:
    """Return a column with the most probable label of `target`, followed by the renamed `probabilities`."""
    predicted_labels = probabilities.dropna().idxmax(axis=1).astype(object)
    prediction = probabilities.set_axis([f"P({target}={label})" for label in probabilities], axis=1)
    prediction.insert(0, f"predicted {target}", predicted_labels)
    return prediction


def _get_true_values(frame: pd.DataFrame, target: Any) -> pd.Series:
    """Return the observed cells in the column of `target`, or raise ClickException if there are none."""
    column_indices = NameMatcher(list(frame.columns)).find_matches(target)
    if len(column_indices) == 1:
        true_values = frame.iloc[:, column_indices[0]].dropna().astype(object)
        if not true_values.empty:
            return true_values
    raise click.ClickException(f"--score needs one column of true values for {target!r}.")


def _format_score(frame: pd.DataFrame, target: Any, prediction: pd.DataFrame, labels: Sequence[Any] | None) -> str:
    """Format the accuracy over the rows in which `target` is observed, or the RMSE if `labels` is None.

    A row without a prediction counts as incorrect.
    """
    true_values = _get_true_values(frame, target)
    predicted_values = prediction.iloc[:, 0].loc[true_values.index]
    row_count = len(true_values)
    row_count_text = f"{row_count:,} rows" if row_count > 1 else "1 row"
    if labels is None:
        rmse = ((as_float_array(true_values) - predicted_values) ** 2).mean(skipna=False) ** 0.5
        return f"{target}: the root mean square error is {rmse:.6g} in {row_count_text}."
    matcher = NameMatcher(labels)
    labels_by_cell = {cell: [labels[index] for index in matcher.find_matches(cell)] for cell in true_values.unique()}
    unknown_cells = [cell for cell, matches in labels_by_cell.items() if not matches]
    if unknown_cells:
        click.echo(
            f"Warning: {target!r} has no state for {format_values(unknown_cells)}, so those rows count as incorrect. "
            "For a marker of a missing value, pass --missing.",
            err=True,
        )
    correct_count = sum(
        labels_by_cell[cell] == [label] for cell, label in zip(true_values, predicted_values, strict=True)
    )
    return f"{target}: {correct_count / row_count:.2%} right in {row_count_text}."
