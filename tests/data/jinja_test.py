"""Each feature of Jinja against the library itself, as `transformers` sets it up."""

import pytest
from transformers.utils import chat_template_utils

from tests.data import jobs

VARIABLES = {
    "m": [{"a": " é ", "n": 3}, {"a": "y'\"\n\x01", "b": 2.5, "n": 1}],
    "d": {"b": None, "A": [True, 1e-7, 1e22, 100.0, -0.5], "items": "水😀"},
    "s": "one two\n\nThree  fOUR ",
}
SOURCES = [
    "  {% if m %}\n  a\n  {%+ endif +%}\nb {#- c -#} c\n{% raw %} {{ x }} {% endraw %}",
    "{% set x = 1 %}{% for i in m %}{% set x = x + 1 %}{{ x }}{% endfor %}{{ x }}{% with x = 5 %}{{ x }}{% endwith %}",
    "{{ -7 // 2 }} {{ -7 % 2 }} {{ 7 / 2 }} {{ 2 ** 10 }} {{ 1.5 * 2 }} "
    "{{ 0 or '' or 'x' }} {{ 2 and 3 }} {{ 1 < 2 < 2 }}",
    "{{ m }} {{ d }} {{ (1,) }} {{ (1, 'a') }} {{ none }} {{ missing }} {{ 'ab' * 2 }} {{ [1] * 2 + [3] }}",
    "{{ d | tojson }} {{ d | tojson(indent=2, sort_keys=true) }} "
    "{{ m | tojson(ensure_ascii=true) }} {{ {1: []} | tojson }}",
    "{{ d | tojson(separators=(',', ':')) }} {{ '<' + (m[1].a | safe) }} {{ '<&>' | e }} {{ '\\u00e9\\x41\\d' }}",
    "{{ m[0].a | trim | length }}{{ m[0].a[::-1][1:] }}{{ m[-1]['b'] }}{{ m.0.n }}{{ m[5] is defined }}{{ s[-5:-2] }}",
    "{{ d['items'] }} {{ d.items is string }} {{ d.get('z', 4) }} {{ d.keys() | list }} "
    "{{ d | dictsort }} {{ 'b' in d }}",
    "{% for k, v in m[1].items() if v is number %}{{ k }}{{ loop.length }}"
    "{{ loop.cycle('+', '-') }}{% else %}!{% endfor %}",
    "{% for i in range(9, 0, -2) %}{% if i == 7 %}{% continue %}{% elif i < 4 %}{% break %}{% endif %}{{ i }}"
    "{{ loop.previtem }}{{ loop.revindex }}{% endfor %}{% for i in [] %}{% else %}empty{% endfor %}",
    "{% macro f(n, end='.') %}{{ n }}{{ i }}{{ g }}{{ f(n - 1, end=end) if n else end }}{% endmacro %}{% set g = '_' %}"
    "{% for i in [2] %}{{ f(i) | upper }}{{ f(0, '!') }}{% endfor %}",
    "{% set n = namespace(t='') %}{% for x in m %}{% set n.t = n.t ~ x.n %}{% endfor %}"
    "{{ n.t }}{% set a, b = 1, 2 %}{{ b }}",
    "{% set t | trim %} a{{ 1 }} {% endset %}[{{ t }}]{% filter upper %}é{% endfilter %}{{ dict(a=1) }}",
    "{{ m | map(attribute='n') | sort | join('-') }} {{ m | selectattr('b', 'defined') | map(attribute='b') | list }}",
    "{{ [1, 2, 3] | reject('odd') | list }} "
    "{{ ['b', 'A', 'a'] | unique | map('upper') | list }} {{ m | sum(attribute='n') }}",
    "{{ [3, 1] | min }}{{ [3, 1] | max }}{{ [1, 2] | reverse | first }}{{ 'ab' | last }}{{ 1 if [] | select else 0 }}",
    "{{ s.split() }} {{ s.split(' ', 1) }} {{ s.rsplit(' ', 2) }} {{ s.splitlines() }} "
    "{{ s.title() }} {{ s | capitalize }}",
    "{{ s.strip('o ') }} {{ s.replace(' ', '_', 2) }} {{ s.startswith(('x', 'on')) }} "
    "{{ s.find('T') }} {{ s.count('e') }}",
    "{{ s | indent(2) }}|{{ s | indent('>', true, true) }}|{{ '%s=%d%%' % ('a', 2) }} {{ '{}{x}{{'.format(1, x=2) }}",
    "{{ missing | default('a') }}{{ '' | default('b', true) }}{{ '12' | int + 1 }}"
    "{{ 'x' | int }}{{ 2 | float }}{{ -3 | abs }}",
    "{{ true is boolean }}{{ 1 is true }}{{ 6 is divisibleby 3 }}{{ d is mapping }}{{ s is sequence }}{{ 1 is in [1] }}"
    "{{ 1 is not float }}{{ none is sameas none }}{{ 'a' not in s }}{{ strftime_now('%Y') }}",
]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return jobs.Job(tmp_path_factory.mktemp("job"))


@pytest.mark.parametrize("source", SOURCES, ids=range(len(SOURCES)))
def test_a_feature_renders_as_in_python(job, source):
    job.set_template(source + "{{ m and d and s and '' }}" + jobs.CHATML)
    record = {"messages": jobs.turns("a", "b"), "chat_template_kwargs": VARIABLES}
    compiled = chat_template_utils._compile_jinja_template(job.tokenizer.chat_template)
    [example] = job.examples([record], "data.train_on=all")
    assert job.tokenizer.decode(example["input_ids"]) == compiled.render(messages=record["messages"], **VARIABLES)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% include 'other' %}", "the statement include is not supported"),
        ("{{ messages | wordwrap }}", "the filter wordwrap is not supported"),
        ("{{ 2 ** 60 }}", "beyond 52 bits"),
        ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "more steps"),
        ("{% set n = namespace(s='x') %}{% for i in range(60) %}{% set n.s = n.s * 2 %}{% endfor %}", "more memory"),
    ],
    ids=range(5),
)
def test_what_cannot_be_rendered_is_named(job, source, message):
    job.set_template(source + jobs.CHATML)
    assert message in job.refusal([{"messages": jobs.turns("a", "b")}])
