"""The life of one run, from its flags to its result."""

import math
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from cenra_envs import Step, Stop, VectorEnvs, load_suite
from cenra_envs.catalog import SUITE_FLAGS, suite_class
from cenra_envs.episodes import FINAL_SCORING, Plan, seed_global_generators
from cenra_envs.processes import call_in_child, forking
from cenra_envs.video import check_rendering, render_without_a_display
from cenra_utils import files
from cenra_utils.cli import format_flag
from cenra_utils.run import device, identity, logs, memory, metrics, pictures, reward_agents, scoring, source_policy
from cenra_utils.run.checkpoints import Learner
from cenra_utils.run.demonstrations import Demonstrations
from cenra_utils.run.directory import RunDirectory, get_run_path
from cenra_utils.run.execution import Executor
from cenra_utils.run.exports import Policy, Reward
from cenra_utils.run.settings import FILE_FLAGS, Settings
from cenra_utils.run.signals import Signals
from cenra_utils.run.tracing import map_leaves
from cenra_utils.run.tracking import Tracker

import torch
from torch import Tensor, nn

LOG_LINES, SCORINGS = 100, 10  # in a run, unless it is extended or the flags say otherwise


@contextmanager
def log_and_suppress_errors(what: str) -> Iterator[None]:
    """For work whose failure must not cost the result."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, Stop) else f"\n{traceback.format_exc()}"
        print(f"The run goes on without {what}: {cause}", file=sys.stderr)


class Run:
    """A script builds its modules inside `with Run(args) as run`, loops over `run.iterations` and calls `run.finish`.

    It puts what it wants logged into `run.metrics`: numbers, one number for each task, or more for a histogram.
    `run.result` is None unless the run has finished already.
    """

    def __init__(self, args: Settings, discrete: bool) -> None:
        args.resolve_defaults()
        self.args, self.discrete, self.began, self.cleanup = args, discrete, time.time(), ExitStack()
        self.stride = args.num_envs * args.action_repeat  # simulator steps per task in one iteration
        self.iteration = self.reported = 0  # iterations done, and those whose scores and metrics have been written
        self.metrics: dict[str, Any] = {}
        self.seconds = dict.fromkeys(("start_up", "checkpoints", "mid_run_scoring", "evaluation"), 0.0)  # of this call
        self.result: dict[str, Any] | None = None
        self.signals: Any = None  # handled from `attach` on
        self.start_callbacks: list[Callable[[], None]] = []  # called once the run may write to its directory
        self.demonstrations: Demonstrations | None = None  # until they are in the buffers
        self.opened_at = time.monotonic()

    def __enter__(self) -> Self:
        with ExitStack() as unless_opened:
            unless_opened.push(self.cleanup)
            self.cleanup.enter_context(forking(self.args.num_workers != 0))
            self.open_suite()
            self.open_directory()
            if not self.result:
                self.open_hardware()
            unless_opened.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self.cleanup.__exit__(*error)
        memory.explain_allocation_error(error[1])

    def open_suite(self) -> None:
        args = self.args
        options = {name: getattr(args, name) for name in SUITE_FLAGS}
        self.suite = load_suite(args.env_id, args.split, not args.features, args.tasks, **options)
        if not args.goal_keys:
            self.suite.forget_goals()
        self.suite.check_goals()
        self.trained_on = self.suite.tasks  # of the reward agent
        self.is_frozen = False
        self.source_states: Tensor | None = None
        if self.suite.discrete != self.discrete:
            kind, script = ("discrete", "cenra_dqn.py") if self.suite.discrete else ("continuous", "cenra_sac.py")
            name = args.get_script()[0]
            twin = name[:-6] + script[-6:] if name.endswith(("_sac.py", "_dqn.py")) else script
            raise Stop(f"{args.env_id} has {kind} actions, which {name} cannot take; use {twin}")
        if args.total_timesteps <= self.suite.steps_spent:
            raise Stop(f"--total-timesteps must exceed the {self.suite.steps_spent} steps that scale the inputs")
        if args.capture_video:
            render_without_a_display()
            with self.suite.select_workers():
                call_in_child(check_rendering, self.suite)

    def open_directory(self) -> None:
        """Reads the saved agent that the run starts from, or takes its input scaling from, if there is one."""
        args, path = self.args, get_run_path(self.args)
        named = {name: getattr(args, name) for name in FILE_FLAGS if getattr(args, name, None)}
        if len(named) > 1:
            raise Stop(f"give only one of {' and '.join(map(format_flag, named))}")
        code = identity.environment_code(args.env_id, self.suite.tasks)
        metadata: dict[str, Any] = {"tasks": [*self.suite.tasks], "environment_code": code, "source": None}
        metadata["source_files"] = {}
        for name, text in named.items():
            file, whole = reward_agents.locate(text, kept=path / reward_agents.SOURCE_COPY), name == FILE_FLAGS[0]
            self.source = reward_agents.read(file, self.suite, held_out=whole and args.split == "test")
            self.suite.load_input_scaling(self.source["input_scaling"])
            self.source_path = file
            self.source_bytes = file.read_bytes()
            metadata["source_files"] = {name: files.digest(self.source_bytes)}
            metadata["source" if whole else "scaling_source"] = self.source["experiment"]
            metadata["is_held_out"] = not reward_agents.find_seen_tasks(self.source, self.suite)
        if args.source_policy and not named:
            raise Stop("--source-policy needs --input-scaling-file or --reward-agent-file, which name the source run")
        if args.demonstrations:
            metadata["demonstrations"] = self.open_demonstrations(path)
            self.suite.demonstration_length = metadata["demonstrations"]["length"]
        self.directory = RunDirectory(path, args, metadata)
        self.cleanup.callback(self.directory.release_lock)
        self.directory.return_to_budget()
        if self.directory.finished:
            self.result = files.read_json(self.path / "result.json") | {"run_dir": str(self.path)}
            logs.print_result(self.result, self.path)
            made = "" if not self.directory.config.get("is_migrated") else ", under the script of an earlier release"
            print(f"This run has finished{made}. A larger --total-timesteps extends it.")

    def open_demonstrations(self, run_path: Path) -> dict[str, Any]:
        """Returns their digest and length. A run with a checkpoint, which holds them, goes on if they are gone."""
        directory = Path(self.args.demonstrations).expanduser()
        if not directory.exists() and (run_path / "checkpoint.pt").exists():
            stored = files.read_json(run_path / "config.json")
            if "demonstrations" in stored:
                return stored["demonstrations"]
        known_tasks = suite_class(self.args.env_id).all_tasks()
        self.demonstrations = Demonstrations(directory, self.suite, known_tasks, self.args)
        return {"digest": self.demonstrations.digest, "length": self.demonstrations.length}

    def iterate_demonstrations(self) -> Iterator[tuple[Tensor, Tensor, Step, Tensor]]:
        """Yields the observation's features, the action, the `Step` and whether that is padding, [tasks, envs]."""
        for fields in self.demonstrations.iterate_steps() if self.demonstrations else ():
            raw_obs, action, step, is_padding = map_leaves(Tensor, lambda tensor: tensor.to(self.device), fields)
            yield self.suite.features(raw_obs), self.suite.from_env(action), step, is_padding
        self.demonstrations = None

    def open_hardware(self) -> None:
        args, cores = self.args, device.available_cores()
        worker_count = cores if args.num_workers is None else args.num_workers or 1
        self.envs = VectorEnvs(self.suite, args.num_envs, worker_count, args.action_repeat)
        self.cleanup.callback(self.envs.close)
        self.cleanup.callback(self.suite.close)
        self.suite.after_forking()
        iteration_count = self.schedule_steps // self.stride
        self.executor = Executor(args, iteration_count, self.check_signals, self.cleanup)
        self.device = self.executor.device
        seed_global_generators(args.seed)
        torch.manual_seed(args.seed)

    @property
    def path(self) -> Path:
        return self.directory.path

    @property
    def schedule_steps(self) -> int:
        """The budget that the run began with."""
        return self.directory.config["schedule_steps"]

    @property
    def global_step(self) -> int:
        """Simulator steps per task so far."""
        return self.suite.steps_spent + self.iteration * self.stride

    @property
    def progress(self) -> float:
        """For schedules: the share done of the steps that the run began with. It passes 1 in an extended run."""
        return self.global_step / self.schedule_steps

    def graphed[Function: Callable[..., Any]](self, function: Function) -> Function:
        """The function as a CUDA graph, or on a CPU as a compiled program. What changes must be kept in tensors."""
        return self.executor.wrap(function)

    def check_signals(self) -> None:
        if self.signals.received:
            self.signals.stop("Stopped while compiling, with no new checkpoint. The last one, if any, stands.")

    def require_start(self, *names: str) -> None:
        """Refuses a budget in which no iteration but the first begins at or after the steps that these flags give."""
        name = max(names, key=lambda each: getattr(self.args, each) or 0)
        last = math.ceil((self.args.total_timesteps - self.suite.steps_spent) / self.stride) - 1
        if last < 1 or self.suite.steps_spent + last * self.stride < getattr(self.args, name):
            raise Stop(
                f"--total-timesteps {self.args.total_timesteps} ends before the first update, which waits for "
                f"{format_flag(name)} {getattr(self.args, name)} and for one iteration of {self.stride} steps"
            )

    def load_reward_agent(self, agent: nn.Module | None, frozen: bool, optional: Collection[str] = ()) -> Tensor | None:
        """Starts from the saved agent, and returns the states that it keeps of its tasks, if any.

        Call this before `attach`. `optional` parts may be on one side only.
        """
        if not self.args.reward_agent_file:
            raise Stop("freezing the reward agent needs --reward-agent-file")
        if agent is None:
            raise Stop("--reward-agent-file needs a run with a reward agent")
        reward_agents.load(self.source["state"], agent, optional)
        self.trained_on = (*self.source["trained_on"], *(() if frozen else self.suite.tasks))
        self.is_frozen = frozen
        self.source_states = self.source.get("states")
        return None if self.source_states is None else self.source_states.to(self.device, copy=True)

    def attach(self, actor: nn.Module, **parts: nn.Module) -> None:
        """Moves the parts to the device. With their optimizers they are the checkpoint, restored if there is one.

        `actor` is the module among them that maps features to the deterministic actions which are scored.
        """
        args, directory = self.args, self.directory
        self.actor, self.learner = actor, Learner({"suite": self.suite, **parts}, self.device)
        memory.check_optimizers(self.learner.optimizers.values(), self.device)
        directory.acquire_lock()
        if saved := directory.read_checkpoint():
            self.learner.load_state_dict(saved)
            self.iteration, self.began = saved["iteration"], self.began - saved["wall_seconds"]
            self.reported = saved["reported"]
            self.demonstrations = None
            self.metrics |= metrics.script_metrics(saved["metrics"], self.suite.tasks)
        self.executor.attach(self.learner.modules, saved.get("calls", {}))
        self.envs.start(Plan(args.seed, args.num_envs, args.action_repeat, args.episode_steps), saved.get("envs"))
        if args.source_policy and not saved:
            choice = source_policy.start_from_best_policy(parts["agents"], self.source_path.parent, self.envs)
            directory.config["source_policies"] = choice
        precision = str(device.matmul_dtype(args)).removeprefix("torch.")
        directory.write_config(hardware=f"{device.describe(self.device)}, in {precision}")
        if directory.config["source_files"]:
            files.write_bytes(directory.path / reward_agents.SOURCE_COPY, self.source_bytes)
        for callback in self.start_callbacks:
            callback()
        self.tracker = Tracker(args, directory, self.global_step)
        self.cleanup.push(lambda kind, *_: self.tracker.close(failed=kind is not None))
        self.signals = Signals(self.envs.workers, self.cleanup)
        start = f"{'Resuming' if saved else 'Starting'} {directory.path} on {directory.config['hardware']}"
        print(start, *args.origin.notes, *self.suite.get_notes(), sep="\n", flush=True)
        self.log = logs.Log(directory.path, saved.get("log_size", 0), self.global_step, args.total_timesteps)
        self.cleanup.callback(self.log.close)
        self.logged_at = time.monotonic(), self.global_step

    def iterations(self) -> Iterator[int]:
        """Yields the number of each iteration that is still to do, and scores, logs and checkpoints between them."""
        saved_at, self.seconds["start_up"] = time.monotonic(), time.monotonic() - self.opened_at
        while True:
            self.report()
            last = self.global_step >= self.args.total_timesteps
            if last or self.signals.received or time.monotonic() - saved_at > self.args.checkpoint_seconds:
                self.save()
                saved_at = time.monotonic()
            if last or self.signals.received:
                break
            yield self.iteration
            self.iteration += 1
            self.log.advance(self.global_step)
        self.log.close()
        self.signals.at_once = (
            f"Stopped at step {self.global_step:,}. The same command with --run-dir {self.path} goes on."
        )
        if self.signals.received:
            self.signals.stop(self.signals.at_once)

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self.seconds[name] += time.monotonic() - began

    def require_finite(self, parameters: bool) -> None:
        named = self.learner.modules.named_parameters() if parameters else ()
        for name in [*metrics.overflowed(self.metrics), *(name for name, x in named if not x.isfinite().all())]:
            raise Stop(f"{name} is not finite at step {self.global_step:,}; the last checkpoint, if any, is kept")

    def report(self) -> None:
        """Writes the line of the iteration just done, if one is due. A signal leaves that to the resumed run."""
        args, step, schedule = self.args, self.global_step, self.schedule_steps
        every = math.ceil(schedule / SCORINGS) if args.eval_every is None else args.eval_every
        scored = every > 0 and step // every > (step - self.stride) // every
        logged = self.iteration % max(1, (schedule - self.suite.steps_spent) // self.stride // LOG_LINES) == 0
        if self.reported < self.iteration and (scored or logged or step >= args.total_timesteps):
            self.require_finite(parameters=scored)
            line: dict[str, Any] = {}
            if scored:
                with self.timing("mid_run_scoring"):
                    scores = self.evaluate_policy(args.seed, FINAL_SCORING + self.iteration, args.curve_episodes)
                if not scores:
                    return
                line = scoring.as_metrics(scores)
            (then, before), now = self.logged_at, time.monotonic()
            speed = {"charts/SPS": (step - before) * len(self.suite.tasks) / (now - then)}
            line |= speed | metrics.episode_metrics(self.envs) | metrics.script_metrics(self.metrics, self.suite.tasks)
            line = {"global_step": step, "wall_seconds": time.time() - self.began} | line
            self.log.write(line)
            self.tracker.log(line)
            self.logged_at = now, step
        self.reported = self.iteration

    def evaluate_policy(self, seed: int, stream: int, episodes: int) -> scoring.Scores:
        self.scoring_envs = scoring.for_scoring(self.envs, seed, stream, episodes, self.args.action_repeat)
        policy = Policy(self.suite, self.actor)
        return scoring.score(policy, self.scoring_envs, episodes, lambda: not (self.signals and self.signals.received))

    def save(self) -> None:
        with self.timing("checkpoints"):
            self.require_finite(parameters=True)
            place = {"iteration": self.iteration, "reported": self.reported, "log_size": self.log.sync()}
            place |= {"wall_seconds": time.time() - self.began, "calls": self.executor.call_counts}  # type: ignore[dict-item]
            state = {"metrics": metrics.script_metrics(self.metrics, self.suite.tasks), "envs": self.envs.state_dict()}
            self.directory.write_checkpoint(place | state | self.learner.state_dict())

    def record_videos(self, directory: Path) -> list[Path]:
        """A video of each task's first episode in the last scoring."""
        videos = [directory / f"{files.file_name(task)}.mp4" for task in self.suite.tasks]
        files.make_folder(directory)
        self.scoring_envs.film(videos)
        return videos

    def finish(
        self,
        reward_agent: nn.Module | None = None,
        weight: float = 1.0,
        shared: bool = True,
        states: Tensor | None = None,
    ) -> dict[str, Any]:
        """Saves the agents, scores the policy and writes the result, which marks the run as finished.

        `weight` is that of the agent's reward for one agent step beside the environment's, and `shared` says that
        one agent serves all tasks. The export is used at every simulator step, so its weight is divided by the repeat.
        `states` are features of this run's tasks, which the saved agent keeps beside those of its earlier tasks.
        """
        args, directory = self.args, self.directory
        figures: dict[str, Any] = {}
        findings: dict[str, float] = {}
        Policy(self.suite, self.actor).export(directory.path / "policy.pt2")
        if reward_agent is not None:
            reward = Reward(self.suite, reward_agent)
            kept = [x.cpu() for x in (self.source_states, None if self.is_frozen else states) if x is not None]
            history: dict[str, Any] = {"trained_on": sorted({*self.trained_on}), "experiment": directory.experiment}
            history |= {"states": torch.cat(kept)} if kept else {}
            reward_agents.save(directory.path / "reward_agent.pt", reward.network, reward.suite, history)
            with log_and_suppress_errors("reward.pt2"):
                reward.export(directory.path / "reward.pt2", weight / args.action_repeat, shared)
            with log_and_suppress_errors("the suite's pictures"), torch.no_grad():
                figures, findings = reward.suite.inspect(reward.network)
        with self.timing("evaluation"):
            scores = self.evaluate_policy(args.seed, FINAL_SCORING, args.eval_episodes)
        result = {"env_id": args.env_id, "seed": args.seed, "steps_per_task": self.global_step}
        result |= {"action_repeat": args.action_repeat, "wall_seconds": time.time() - self.began}
        result["parameters"] = self.learner.trained_parameters()
        result |= scores | {
            "findings": findings,
            "seconds": self.seconds | {"compiling": self.executor.compile_seconds},
        }
        final = scoring.as_metrics(scores) | {f"eval/{name}": value for name, value in findings.items()}
        files.write_json(directory.path / "result.json", result)
        (directory.path / "checkpoint.previous.pt").unlink(missing_ok=True)
        logs.print_result(result, directory.path)

        self.signals.at_once = "Stopped after the result was written."
        with log_and_suppress_errors("its curves"):
            pictures.draw_curves(directory.path, self.suite.tasks)
        with log_and_suppress_errors("its pictures or videos"):
            drawn = [pictures.save_figure(figure, directory.path / f"{name}.png") for name, figure in figures.items()]
            videos = self.record_videos(directory.path / "videos") if args.capture_video else []
            self.tracker.log_media(self.global_step, drawn, videos)
        self.tracker.log({"global_step": self.global_step} | final)
        return {"format": files.FORMAT, **result, "run_dir": str(directory.path)}
