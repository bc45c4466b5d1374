"""From a row's turns to the text that a model is trained on.

`reading` gives a `Conversation`, `adapting` fits it to a chat template, and `turns` finds what is
trained in the text that `template` writes.
"""
