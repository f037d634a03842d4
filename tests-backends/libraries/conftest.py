import sys

# OpenEnv does without it. It is only for the web interface, takes seconds to import, and has telemetry.
sys.modules["gradio"] = None
