"""The episode driver: from tasks to episodes, one turn being the simple case of many."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from redink.config import PromptConfig
from redink.model.policy import Policy
from redink.records import Task
from redink.rollout.draws import Completion, Sampler, Sampling
from redink.rollout.episode import Episode, Turn
from redink.rollout.fast import FastSampler
from redink.rollout.graph import GraphSampler
from redink.rollout.plain import PlainSampler
from redink.rollout.text import Codec

# The tokens that the world adds after a turn, or None if the episode is over.
Observe = Callable[[Episode], Sequence[int] | None]


def choose_sampler(policy: Policy) -> Sampler:
    if policy.fusion is None:
        return PlainSampler(policy)
    return (GraphSampler if policy.device.type == "cuda" else FastSampler)(policy, policy.fusion)


class Driver:
    def __init__(self, policy: Policy, prompt: PromptConfig) -> None:
        self.codec = Codec(policy.source.tokenizer, prompt)
        self.sampler = choose_sampler(policy)
        self._stop_ids = policy.source.stop_ids

    def run(
        self,
        draws: Sequence[tuple[Task, int]],
        sampling: Sampling,
        key: tuple[object, ...],
        observe: Observe = lambda episode: None,
    ) -> list[Episode]:
        """An episode for each (task, sample number), which with `key` decides its random draws."""
        sampling = replace(sampling, stop_ids=self._stop_ids, hits_stop_text=self.codec.hits_stop_text)
        tasks = {id(task): task for task, _ in draws}
        prompts = {identity: self.codec.encode_prompt(task) for identity, task in tasks.items()}
        episodes = [Episode(task=task, sample=n, tokens=prompts[id(task)], turns=()) for task, n in draws]
        going = dict(enumerate(episodes))
        while going:
            completions = {
                i: Completion(context=tuple(e.tokens), key=(*key, e.task.id, e.sample, len(e.turns)))
                for i, e in going.items()
            }
            self.sampler.complete(list(completions.values()), sampling)
            for i, completion in completions.items():
                episode = episodes[i] = self._extend(going.pop(i), completion)
                if (observation := observe(episode)) is not None:
                    going[i] = replace(episode, tokens=(*episode.tokens, *observation))
        return episodes

    def _extend(self, episode: Episode, completion: Completion) -> Episode:
        assert completion.stop is not None
        opening = "" if episode.turns else self.codec.opening(episode.task)
        text, spans = self.codec.decode_answer(completion.context, completion.tokens)
        turn = Turn(
            start=len(episode.tokens),
            answer=opening + text,
            spans=[(len(opening) + start, len(opening) + end) for start, end in spans],
            logprobs=completion.logprobs,
            entropies=completion.entropies,
            stop=completion.stop,
        )
        return replace(episode, tokens=(*episode.tokens, *completion.tokens), turns=(*episode.turns, turn))
