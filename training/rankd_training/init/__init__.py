"""`rankd init`'s guesses: proposing a config for files that nothing is known about.

`data_settings` proposes the section [data], `features` proposes the features, and `config_text` writes them as TOML.
"""
