"""A vLLM worker extension that can also make forward passes slow, so that a request lasts as long as a test needs."""

import time

from tests.support.stack.inspection import Inspector


class SlowableInspector(Inspector):
    def inspect_slow_down(self, seconds):
        self._slowing_hook = self.get_model().register_forward_pre_hook(lambda *_: time.sleep(float(seconds)))

    def inspect_record_slowly(self, seconds):
        """Unlike a hook on the model, this also slows the passes that replay a CUDA graph."""
        self.inspect_record_passes()
        record = self.model_runner.execute_model

        def slowly(*arguments, **keywords):
            time.sleep(float(seconds))
            return record(*arguments, **keywords)

        self.model_runner.execute_model = slowly

    def inspect_speed_up(self):
        self._slowing_hook.remove()
