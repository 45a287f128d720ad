"""A row's own settings, over the command's flags."""

from collections.abc import Mapping
from typing import Any, cast

from foretell.core.errors import explained
from foretell.settings.options import Options


def merged(flags: Options, own: Mapping[str, Any]) -> Options:
    """Each of the template's variables counts as a setting by itself."""
    options = {**flags, **own}
    variables = flags.get("chat_template_kwargs"), own.get("chat_template_kwargs")
    if isinstance(variables[0], dict) and isinstance(variables[1], dict):
        options["chat_template_kwargs"] = variables[0] | variables[1]
    if isinstance(bias := own.get("logit_bias"), dict):
        with explained("the keys of logit_bias must be token ids"):  # which JSON holds as text
            options["logit_bias"] = {int(token): amount for token, amount in bias.items()}
    return cast(Options, options)
