"""The builder's configuration and optimization profiles."""

from dataclasses import replace
from typing import Any

from trtcache.capabilities import Feature, supports
from trtcache.errors import InvalidOptionsError
from trtcache.graph.summary import InputSpec
from trtcache.keys.missing_ranges import require_ranges
from trtcache.keys.profiles import check_shape_range, check_value_range
from trtcache.keys.specs import BuildSpec
from trtcache.node.library import compute_capabilities, load_lean_runtime
from trtcache.options import BuilderOptions, Profile
from trtcache.target import WINDOWS, Target


def create_config(trt: Any, builder: Any, options: BuilderOptions, target: Target) -> Any:
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # without it, layers are bare names
    _set_options(trt, config, options)
    _set_target(trt, config, target)
    if options.version_compatible:
        if target.platform == WINDOWS:  # this machine has no lean runtime for Windows to embed
            config.set_flag(trt.BuilderFlag.EXCLUDE_LEAN_RUNTIME)
        elif not options.exclude_lean_runtime:
            load_lean_runtime()
    return config


def _set_options(trt: Any, config: Any, options: BuilderOptions) -> None:
    if options.dla_core is not None:
        config.default_device_type = trt.DeviceType.DLA
    for name, setting in options.settings():
        value = getattr(options, name)
        # A flag that is off by default is left alone, because this TensorRT may not have it.
        if setting.flag and (value or not options.is_default(name)):
            (config.set_flag if value else config.clear_flag)(getattr(trt.BuilderFlag, setting.flag))
        if setting.attribute and value is not None:
            setattr(config, setting.attribute, getattr(trt, setting.enum)(value) if setting.enum else value)
        if setting.preview and value:
            config.set_preview_feature(getattr(trt.PreviewFeature, setting.preview), True)
    for item in filter(None, options.tactic_sources.split(",")):
        sources, bit = config.get_tactic_sources(), 1 << int(getattr(trt.TacticSource, item[1:].upper()))
        config.set_tactic_sources(sources | bit if item[0] == "+" else sources & ~bit)
    if (
        options.strip_weights and not options.refit
    ):  # The engine will be refitted with the weights that it was built from.
        config.set_flag(trt.BuilderFlag.REFIT_IDENTICAL)
    if options.workspace_mib is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mib << 20)
    if options.tactic_shared_memory is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.TACTIC_SHARED_MEMORY, options.tactic_shared_memory)


def _set_target(trt: Any, config: Any, target: Target) -> None:
    if target.compute_capability and supports(Feature.CHOSEN_CAPABILITIES, target.backend, target.version, None):
        config.num_compute_capabilities = len(target.compute_capability)
        for index, capability in enumerate(target.compute_capability):
            config.set_compute_capability(compute_capabilities(trt)[capability], index)
    if level := target.hardware_compatibility:
        config.hardware_compatibility_level = getattr(trt.HardwareCompatibilityLevel, level.upper())
    if target.platform == WINDOWS:
        config.runtime_platform = trt.RuntimePlatform.WINDOWS_AMD64


def add_profiles(builder: Any, network: Any, config: Any, spec: BuildSpec, inputs: tuple[InputSpec, ...]) -> None:
    # Paired by position: the parser renames an input that is also an output.
    tensors = {model_input.name: network.get_input(index) for index, model_input in enumerate(inputs)}
    specs = {
        model_input.name: replace(model_input, sets_a_shape=tensors[model_input.name].is_shape_tensor)
        for model_input in inputs
    }
    for index, profile in enumerate(spec.profiles or [{}]):
        where = f"profiles[{index}]"
        require_ranges(profile, list(specs.values()), where if spec.profiles else None)
        if spec.profiles and config.add_optimization_profile(_profile(builder, profile, specs, tensors, where)) < 0:
            raise InvalidOptionsError(f"TensorRT refuses {where}. Check that its numbers are real sizes.")


def _profile(builder: Any, profile: Profile, specs: dict[str, InputSpec], tensors: dict[str, Any], where: str) -> Any:
    result = builder.create_optimization_profile()
    for name, given in profile.items():
        model_input = specs[name]
        (check_value_range if model_input.sets_a_shape else check_shape_range)(model_input, given, where)
        set_range = result.set_shape_input if model_input.sets_a_shape else result.set_shape
        try:
            set_range(tensors[name].name, given.min, given.optimum, given.max)
        except (ValueError, RuntimeError, TypeError) as error:
            raise InvalidOptionsError(
                f"TensorRT refuses the range that {where} gives input {name!r}. It takes up to 8 axes, and sizes "
                "that fit in memory."
            ) from error
    return result
