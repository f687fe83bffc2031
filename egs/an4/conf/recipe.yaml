# All settings have their defaults: the light encoder with CTC and transducer heads, sized for 40 minutes of speech.
# The dev set is held out from train by speaker. docs/config.md lists every setting.
