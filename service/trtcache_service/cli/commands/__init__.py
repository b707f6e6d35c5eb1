"""One module for each command, or for a few related commands.

A module is imported only when one of its commands runs, which keeps `trtcache --help` and cache hits fast.
"""

# For each command: its function or its Typer group, as module:name, and its line in `trtcache --help`.
COMMANDS = {
    "serve": ("serve:serve", "Run the HTTP service."),
    "worker": ("worker:worker", "Run a build worker for a farm."),
    "build": ("build:build", "Find or build an engine."),
    "wait": ("build:wait", "Wait until a build has ended."),
    "log": ("build:log", "Print a build's log, or follow it."),
    "trtexec": ("trtexec:trtexec", "Build an engine from a trtexec command line."),
    "sync": ("sync:sync", "Build the engines of a TOML file, and write a lock file."),
    "calibrate": ("model:calibrate", "Find or make a calibration table."),
    "analyze": ("model:analyze", "List the nodes that TensorRT does not support."),
    "hash": ("model:hash_model", "Print a model's graph hash."),
    "key": ("explain:key", "Print the key of a build, without building."),
    "why": ("explain:why", "Explain why a build would miss the cache."),
    "diff": ("explain:diff", "Compare two engines."),
    "info": ("info:info", "Describe an engine, by its key, alias or file."),
    "alias": ("alias:app", "Manage aliases, such as detector:prod."),
    "rebuild": ("rebuild:rebuild", "Rebuild engines for a new TensorRT or another GPU."),
    "pull": ("pull:pull", "Fetch an alias's engine for this machine."),
    "export": ("export:export", "Pack an engine for Triton or ONNX Runtime, or for another site."),
    "import": ("imports:import_files", "Store engines that were built elsewhere, or an OCI archive."),
    "sign": ("signing:sign", "Sign an engine or an alias that was stored unsigned."),
    "attestation": ("signing:attestation", "Print the Sigstore bundle of an engine or an alias."),
    "ls": ("upkeep:ls", "List engines and jobs."),
    "stats": ("upkeep:stats", "Show the cache's size, hits and time saved."),
    "cancel": ("upkeep:cancel", "Stop a queued or running build."),
    "rm": ("upkeep:rm", "Remove engines or failed jobs."),
    "pin": ("upkeep:pin", "Protect an engine from eviction and deletion."),
    "unpin": ("upkeep:unpin", "Remove an engine's pin."),
    "verify": ("upkeep:verify", "Check the stored files for damage."),
    "prune": ("upkeep:prune", "Free disk space in the cache."),
    "move-in": ("upkeep:move_in", "Move a cache directory into a bucket."),
    "doctor": ("doctor:doctor", "Diagnose problems of this machine or a server."),
    "plugin": ("plugin:app", "Compile and check plugins for custom operators."),
    "signing-key": ("signing:key_app", "Create the key pair for signatures."),
    "token": ("token:app", "Create, list and revoke access tokens."),
}
