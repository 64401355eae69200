"""Files of settings and few-shot templates: what was typed is what arrives."""

import pytest

import prefnb
from prefnb.data.yaml_files import read_yaml
from prefnb.errors import ConfigError

JINJA = "{{ q }} ||| {{ answer_choices[label] }}"


@pytest.mark.parametrize("typed", ["2024.10", "0123", "2024_10_01", "12:30", "no", "None", "1e3"])
def test_yaml_text_is_never_retyped(typed, tmp_path):
    (path := tmp_path / "a.yaml").write_text(f"run_name: {typed}\nnested: [{{key: {typed}}}]")
    assert read_yaml(path) == {"run_name": typed, "nested": [{"key": typed}]}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.yaml", "beta: 0.1\nseed: 1\nbeta: 0.5", "'beta' is given twice"),
        ("a.yaml", "a: {x: 1, x: 2}", "'x' is given twice"),
        ("a.json", '{"beta": 0.1, "beta": 0.5}', "'beta' is given twice"),
        ("a.yaml", "[" * 5000, "nested over 20 deep"),
        ("a.json", "[" * 50_000, "nested over 20 deep"),
        ("a.yaml", "&loop [*loop]", "nested over 20 deep"),
        ("a.yaml", "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "100,000"),
    ],
    ids=range(7),
)
def test_repeats_nesting_and_aliases_are_refused(name, content, cause, tmp_path):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(ConfigError, match=f"{name}.*{cause}"):
        read_yaml(path)


@pytest.mark.parametrize("choices", [["{{ 7*7 }}", "b"], ["a ||| b", "c"], ["C{#", "b"]])
def test_a_list_of_choices_is_text(choices):
    [template] = prefnb.load_templates(JINJA, answer_choices=choices)
    assert list(template.apply({"q": "x", "label": 0}).answers) == choices


def test_choices_in_a_template_file_stay_text(tmp_path):
    (path := tmp_path / "a.yaml").write_text(f"jinja: '{JINJA}'\nanswer_choices: [no, yes, 1.50]")
    assert prefnb.load_templates(path)[0].apply({"q": "x", "label": 0}).answers == ("no", "yes", "1.50")
