"""The formula languages of GeNIe and Hugin."""

import math
import random
from html import escape
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose

import sepset as ss
from tests.support.model_files import EXCHANGE_DIRECTORY, get_table_rows, read_model_content

BOOLEAN_SUBTYPE = "subtype = boolean;"


def build_xdsl(formula, parent_content="", root_attributes="", bounds=""):
    return f"""<smile version="1.0" id="n" {root_attributes}><nodes>
<cpt id="d"><state id="a"/><state id="b"/><state id="c"/>{parent_content}
<probabilities>0.2 0.3 0.5</probabilities></cpt>
<equation id="x"><definition>x=Normal(0,1)</definition></equation>
<equation id="y"><parents>d x</parents><definition {bounds}>y={escape(formula)}</definition></equation>
</nodes></smile>"""


def format_state_attributes(subtype, *values):
    return f"subtype = {subtype}; state_values = ({' '.join(map(str, values))});"


def generate_rows(directory, formula, states, options="", **parents):
    text = "".join(f"node {name} {{ {body} }} potential ({name}) {{ }}\n" for name, body in parents.items())
    text += f"node Y {{ {states} }} potential (Y | {' '.join(parents)}) {{ {options} model_data = ({formula}); }}"
    return get_table_rows(read_model_content(directory, text, ".net"), "Y")


@pytest.mark.parametrize(
    ("name", "expected_means"),
    [
        ("unary_minus", [0, 1, 4]),
        ("power_order", [1, 4, 16]),
        ("ternary", [3, 5, 3]),
        ("switch", [7, 0, 0]),
        ("ln", np.log([1, 2, 3])),
        ("sum", [1, 2, 3]),
    ],
)
def test_genie_reads_sample_equations(name, expected_means):
    rows = get_table_rows(ss.read(EXCHANGE_DIRECTORY / f"{name}.xdsl"), "y")
    assert_allclose(rows.T, [expected_means, [1, 1, 1]])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("2*2+3/3-2+1", 4),
        ("2*(2+3)/(3-2)+1", 11),
        ("2^-1*4", 2),
        ("3-2^2", -1),
        ("3>2>1", 0),
        ("d=0?1:d=1?2:3", [1, 2, 3]),
        ("1+d>1?10:20+1", [21, 10, 10]),
        ("Truncate(49*d/49)", [0, 1, 2]),
        ("Choose(d,5,6)", [5, 6, 0]),
        ('Switch(d,"b",1,1,2,"c",3,9)', [9, 1, 3]),
        ('If(d="a",0,1/d)', [0, 1, 0.5]),
        ("Xor(0,1,2,-3,0)+10*Xor(1,1,0,2,2)", 1),
        ("And(1=1,2,3)+10*Or(1=0,0,0)", 1),
        ("Round(d-1.5)", [-2, -1, 1]),
        ("Trim(d,0.5,1.5)*Sign(-3)", [-0.5, -1, -1.5]),
        ("Log(8,2)+Log10(Pow10(d))", [3, 4, 5]),
        ("SumSq(3,d)", [9, 10, 13]),
        ("Fact(d+2)+FactDouble(5)", [17, 21, 39]),
        ("Combin(4,d)+Multinomial(2,1,1)", [13, 16, 18]),
        ("GCD(12,18)+LCM(4,6)", 18),
        ("Exp(Gammaln(5))+Erf(0)", 24),
        ("Cos(Pi())+Asin(1)*2/SqrtPi(1)^2", 0),
    ],
)
def test_genie_evaluates_operators_and_functions(tmp_path, formula, expected):
    means = get_table_rows(read_model_content(tmp_path, build_xdsl(formula), ".xdsl"), "y")[:, 0]
    assert_allclose(means, expected, atol=1e-13)


@pytest.mark.parametrize("formula", ["1/0", "x/0", "Sum()/Sum()", "1e200*1e200", "1e200*(1e200*x)", "1e308+1e308"])
def test_genie_rejects_arithmetic_errors_in_constants(tmp_path, formula):
    with pytest.raises(ss.FormatError, match="arguments that it cannot take"):
        read_model_content(tmp_path, build_xdsl(f"Normal({formula},1)"), ".xdsl")


def test_genie_combines_linear_terms_in_each_row(tmp_path):
    formula = "Sum(If(d=0,x,2)*If(d=0,3,x), Normal(1,3), -Normal(d,4))"
    rows = get_table_rows(read_model_content(tmp_path, build_xdsl(formula), ".xdsl"), "y")
    assert_allclose(rows, [[1, 5, 3], [0, 5, 2], [-1, 5, 2]])


def build_expression(rng, depth):
    """Return a GeNIe formula with only the parentheses that it needs, its precedence, and its value for each d."""
    if depth == 0:
        constant = rng.randint(1, 3)
        return rng.choice([("d", 0, np.arange(3.0)), (str(constant), 0, np.full(3, float(constant)))])

    def build_operand(max_precedence):
        text, precedence, values = build_expression(rng, rng.randrange(depth))
        return text if precedence <= max_precedence else f"({text})", values

    symbol, precedence, function = rng.choice(
        [
            ("negate", 1, None),
            ("^", 2, np.power),
            ("*", 3, np.multiply),
            ("/", 3, np.divide),
            ("+", 4, np.add),
            ("-", 4, np.subtract),
            ("<", 5, np.less),
            ("<>", 5, np.not_equal),
            ("?", 6, None),
        ]
    )
    if symbol == "negate":
        text, values = build_operand(1)
        return f"-{text}", 1, -values
    if symbol == "?":
        texts, operands = zip(build_operand(5), build_operand(6), build_operand(6), strict=True)
        return "{}?{}:{}".format(*texts), 6, np.where(*operands)
    texts, operands = zip(build_operand(precedence), build_operand(precedence - 1), strict=True)
    return symbol.join(texts), precedence, function(*operands) * 1.0


def test_genie_follows_precedence_table_on_random_formulas(tmp_path):
    rng = random.Random(0)
    checked_count = 0
    while checked_count < 200:
        try:
            with np.errstate(all="raise"):
                formula, _, expected = build_expression(rng, 4)
        except FloatingPointError:
            continue
        rows = get_table_rows(read_model_content(tmp_path, build_xdsl(formula), ".xdsl"), "y")
        assert_allclose(rows[:, 0], expected, err_msg=formula)
        checked_count += 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ((EXCHANGE_DIRECTORY / "reject.xdsl").read_text(), "'y' has bounds.*rejectoutliers.*not Gaussian"),
        (build_xdsl("x", root_attributes='rejectoutliers="true"', bounds='upper="3"'), "rejectoutliers"),
        (build_xdsl("d", parent_content="<intervals>0 1 5 9</intervals>"), "'d', whose intervals"),
        (build_xdsl("d", parent_content="<weights>1 2</weights>"), "'d' has a <weights>"),
        (build_xdsl("d").replace('id="d"', 'id="d" dynamic="plate"'), "dynamic for 'd'"),
        (build_xdsl("Log(2)"), r"Write Ln\(x\)"),
        (build_xdsl("Choose(0.5,1,2)"), "must be an integer"),
        (build_xdsl("Sqrt(4,9)"), "'sqrt' has arguments"),
        (build_xdsl("Ln(d)"), "'ln' has arguments"),
        (build_xdsl("x>0?1:2"), "not linear"),
        (build_xdsl("Bernoulli(0.5)"), "'bernoulli' is not supported"),
    ],
    ids=lambda value: value[:20],
)
def test_genie_rejects_unsupported_equations(tmp_path, text, message):
    with pytest.raises(ss.FormatError, match=message):
        read_model_content(tmp_path, text, ".xdsl")


@pytest.mark.parametrize(
    "options", [{"root_attributes": 'rejectoutliers="true"'}, {"bounds": 'lower="0" upper="1"'}], ids=str
)
def test_genie_reads_equation_that_is_not_truncated(tmp_path, options):
    model = read_model_content(tmp_path, build_xdsl("Normal(x,2)", **options), ".xdsl")
    assert_allclose(get_table_rows(model, "y"), [[0, 2, 1]] * 3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("interval_equal", [[0, 1], [1, 0], [1, 0]]),
        ("interval_greater", [[1, 0], [1, 0], [0, 1]]),
        ("binomial", [[0.9, 0.1]]),
    ],
)
def test_hugin_reads_sample_formulas(name, expected):
    assert_allclose(ss.read(EXCHANGE_DIRECTORY / f"{name}.net").tables[-1], expected)


@pytest.mark.parametrize(("options", "expected"), [("", 0.48), ("samples_per_interval = 26;", 0.5)])
def test_hugin_samples_interval_parents(tmp_path, options, expected):
    """The table that Hugin generates for this model has 0.48 and 0.52."""
    states = format_state_attributes("interval", 0, 1, 2, 3, 4)
    rows = generate_rows(tmp_path, "2 * A", states, options, A=format_state_attributes("interval", 0, 1, 2))
    assert_allclose(rows, [[expected, 1 - expected, 0, 0], [0, 0, expected, 1 - expected]])


def test_hugin_matches_enumeration_of_samples(tmp_path):
    rng = np.random.default_rng(0)
    edges = np.sort(rng.random((3, 3)), axis=1).tolist()
    parents = {name: format_state_attributes("interval", *values) for name, values in zip("ABC", edges, strict=True)}
    states = format_state_attributes("interval", "-infinity", 0, 0.3, "infinity")
    rows = generate_rows(tmp_path, "if (A > B, A * C, B - C)", states, "samples_per_interval = 4;", **parents)
    expected = np.zeros((2, 2, 2, 3))
    for codes, fractions in product(product(range(2), repeat=3), product([1 / 8, 3 / 8, 5 / 8, 7 / 8], repeat=3)):
        samples = zip(codes, fractions, edges, strict=True)
        a_value, b_value, c_value = (
            np.interp(code + fraction, range(3), endpoints) for code, fraction, endpoints in samples
        )
        result = a_value * c_value if a_value > b_value else b_value - c_value
        expected[(*codes, int(result >= 0) + int(result >= 0.3))] += 1 / 64
    assert_allclose(rows, expected.reshape(8, 3))


def test_hugin_assigns_endpoints_to_intervals(tmp_path):
    states = format_state_attributes("interval", 0, 1, 1, 2, 3)
    rows = generate_rows(tmp_path, "A", states, A=format_state_attributes("number", 0, 1, 1.5, 2, 3))
    assert rows.argmax(axis=1).tolist() == [0, 1, 2, 3, 3]
    unbounded_states = format_state_attributes("interval", "-infinity", 0, 5, "infinity")
    assert generate_rows(tmp_path, "or (A < 0, A > 5)", BOOLEAN_SUBTYPE, A=unbounded_states)[:, 1].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    "formula",
    [
        "-2^2 == -4",
        "2^3^2 == 512",
        "and (1 = 1, 1 <> 2, not (1 != 1))",
        "mod (-1, 3) + floor (1.5) + ceil (1.5) + log2 (8) + log (1) == 8",
        '(#A == 1) == (A == "on")',
        'if (A == "on", "off", "on") != A',
    ],
)
def test_hugin_evaluates_true_statements(tmp_path, formula):
    assert generate_rows(tmp_path, formula, BOOLEAN_SUBTYPE, A='states = ("off" "on");')[:, 1].tolist() == [1, 1]


def test_hugin_matches_numbered_state_despite_float_error(tmp_path):
    assert generate_rows(tmp_path, "0.1 + 0.2", format_state_attributes("number", 0.1, 0.3)).tolist() == [[0, 1]]


def compute_normal_cdf(x):
    return math.erfc(-x / math.sqrt(2)) / 2


@pytest.mark.parametrize(
    ("formula", "expected_cdf"),
    [
        ("Normal (1, 4)", compute_normal_cdf(0.5)),
        ("LogNormal (1, 4)", compute_normal_cdf((math.log(2) - 1) / 2)),
        ("Exponential (3)", 1 - math.exp(-6)),
        ("Exponential (3, 1)", 1 - math.exp(-3)),
        ("Gamma (2, 4)", 1 - 1.5 * math.exp(-0.5)),
        ("Weibull (3, 4)", 1 - math.exp(-1 / 8)),
        ("Beta (2, 1, 0, 4)", 0.25),
        ("Uniform (1, 5)", 0.25),
        ("Triangular (0, 4, 5)", 0.2),
        ("PERT (0, 4, 4)", 0.5**5),
        ("truncate (Exponential (1), 1)", 1 - math.exp(-1)),
        ("truncate (Normal (-28, 1), 1.9, 9)", 1 - compute_normal_cdf(-30) / compute_normal_cdf(-29.9)),
        ("Poisson (1)", 2 / math.e),
    ],
)
def test_hugin_discretizes_distributions_over_intervals(tmp_path, formula, expected_cdf):
    rows = generate_rows(tmp_path, formula, format_state_attributes("interval", "-infinity", 2, "infinity"))
    assert_allclose(rows, [[expected_cdf, 1 - expected_cdf]])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("Binomial (N, 0.5)", [[1, 0, 0], [0.25, 0.5, 0.25]]),
        ("Poisson (N)", [[1, 0, 0], [math.exp(-2), 2 * math.exp(-2), 1 - 3 * math.exp(-2)]]),
        ("Geometric (0.25)", [[0.25, 0.1875, 0.5625]] * 2),
        ("NegativeBinomial (2, 0.25)", [[0.0625, 0.09375, 0.84375]] * 2),
        ("if (N == 0, 1, Distribution (1, N, 1))", [[0, 1, 0], [0.25, 0.5, 0.25]]),
    ],
)
def test_hugin_tabulates_distributions_over_numbers(tmp_path, formula, expected):
    rows = generate_rows(
        tmp_path, formula, format_state_attributes("number", 0, 1, 2), N=format_state_attributes("number", 0, 2)
    )
    assert_allclose(rows, expected)


@pytest.mark.parametrize(
    ("formula", "states", "options", "message"),
    [
        ("A == 0", BOOLEAN_SUBTYPE, "", "expected a number, but found the labeled node 'A'"),
        ('A == "of"', BOOLEAN_SUBTYPE, "", "'of' is none of the states"),
        ("Normal (0, 1)", format_state_attributes("interval", 0, 1, 9), "", "cover only 0.5 of"),
        ("Binomial (3, 0.5)", format_state_attributes("number", 0, 1), "", "cover only 0.5 of"),
        ("Binomial (1, 1.5)", format_state_attributes("number", 0, 1), "", "out of range"),
        ("Normal (0, 1)", format_state_attributes("number", 0, 1), "", "needs the subtype interval"),
        ("1 + Poisson (1)", format_state_attributes("number", 0, 1), "", "expected a number, but found a distribution"),
        ("7", format_state_attributes("interval", 0, 1, 5), "", "gives 7.0, which is none of its states"),
        ("1", format_state_attributes("interval", 0, 5, 1), "", "state_values that decrease"),
        ("1", format_state_attributes("fuzzy", 0, 1), "", "subtype 'fuzzy'"),
        ("true", BOOLEAN_SUBTYPE, "weights = (1 2);", "attribute `weights` is not supported"),
        ("true", BOOLEAN_SUBTYPE, "samples_per_interval = 0;", "positive integer"),
    ],
)
def test_hugin_rejects_invalid_formulas(tmp_path, formula, states, options, message):
    with pytest.raises(ss.FormatError, match=message):
        generate_rows(tmp_path, formula, states, options, A='states = ("off" "on");')


def test_hugin_limits_samples_of_interval_parents(tmp_path):
    parents = dict.fromkeys("ABCDEFG", format_state_attributes("interval", 0, 1, 2))
    assert generate_rows(tmp_path, "A > 1", BOOLEAN_SUBTYPE, **parents)[:, 1].tolist() == [0] * 64 + [1] * 64
    with pytest.raises(ss.FormatError, match="too large"):
        generate_rows(tmp_path, " + ".join(parents) + " > 1", BOOLEAN_SUBTYPE, **parents)
