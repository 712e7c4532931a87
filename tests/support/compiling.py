from contextlib import contextmanager

import jax


@contextmanager
def compilations():
    """A list that gains an entry for each program that is lowered."""
    seen = []

    def note(event, *_, **__):
        seen.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
