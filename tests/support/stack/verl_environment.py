"""Environment variables for verl's runs, in a module that needs no Ray."""

ON_A_CPU = {"VERL_USE_EXTERNAL_MODULES": "tests.support.stack.verl_on_cpu", "VERL_ENGINE_DEVICE": "cuda"}
PATIENT_RAY = {"RAY_worker_register_timeout_seconds": "300", "RAY_raylet_start_wait_time_s": "200"}
