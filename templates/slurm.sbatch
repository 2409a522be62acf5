#!/bin/bash
{% block directives %}
{% for directive in directives %}
#SBATCH {{ directive }}
{% endfor %}
{% endblock %}
{% if modules or setup or options.template %}
# shellcheck disable=SC1090,SC1091
{% endif %}

# `launchpad submit` passes the run directory, with its code snapshot. Without it, one is created.
export LAUNCHPAD_RUN=${1-}
set --
{% if modules %}
type module &>/dev/null || source /etc/profile
{% endif %}
set -e
cd {{ cwd | bash }}
{% block setup %}
{% if modules %}
module load {{ modules | words }}
{% endif %}
{% for line in setup %}
{{ line }}
{% endfor %}
{% endblock %}
{% for name, value in variables.items() %}
export {{ name }}={{ value | bash }}
{% endfor %}
{% for name in secrets %}
: "${{ '{' ~ name }}:?contains a secret, so it must be in the environment of sbatch}"
{% endfor %}

# One supervisor on each node. They save and requeue before the time limit and on preemption.
{% block launch %}
exec {{ batch | words }} -- \
  {{ srun | words }} \
{% if container %}
  {{ container | words }} \
{% endif %}
  {{ run | words }} -- \
  {{ command | words }}
{% endblock %}
