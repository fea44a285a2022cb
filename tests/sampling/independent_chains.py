"""A chain sampler whose sweeps are exact draws from a small model, as a base for samplers with one defect or trait."""

import numpy as np

import sepset as ss
from sepset.plugin import Cost, hookimpl


class IndependentChains:
    """A batch of chains that records the length of each call of `advance`."""

    def __init__(self, sizes, probabilities, count, seed, calls):
        self.sizes = sizes
        self.probabilities = probabilities
        self.count = count
        self.operations = 1e3 * count
        self.rng = np.random.default_rng(seed)
        self.calls = calls
        self.states = self.draw_states(1)[:, 0]

    def draw_states(self, sweep_count):
        joint_indices = self.rng.choice(self.probabilities.size, (sweep_count, self.count), p=self.probabilities)
        return np.array(np.unravel_index(joint_indices, self.sizes))

    def advance(self, sweeps, sums):
        self.calls.append(sweeps)
        trajectory = self.draw_states(sweeps)
        self.states = trajectory[:, -1]
        if sums is not None:
            sums += [
                (codes == state).sum(axis=0)
                for codes, size in zip(trajectory, self.sizes, strict=True)
                for state in range(size)
            ]

    def codes(self):
        return self.states


class IndependentSampler:
    """A plugin with one sampler, which starts one batch of `chains_class`. Keywords become its attributes."""

    name = "independent"

    def __init__(self, chains_class=IndependentChains, **attributes):
        self.chains_class = chains_class
        self.calls = []
        vars(self).update(attributes)

    def assess(self, model, query, options):
        return Cost(1e3, 1e3, exact=False)

    def prepare(self, model, options):
        return IndependentStarter(self, model, options.get("chains", 32))

    @hookimpl
    def sepset_samplers(self):
        return [self]


class IndependentStarter:
    def __init__(self, sampler, model, chain_count):
        self.sampler = sampler
        self.model = model
        self.chain_count = chain_count

    def start(self, evidence, seed):
        variables = self.model.variables
        observations = {name: code for name, code in zip(variables, evidence.codes.tolist(), strict=True) if code >= 0}
        probabilities = ss.infer(self.model, "enumeration").joint(variables, observations).values.ravel()
        sizes = self.model.domain.sizes
        yield [self.sampler.chains_class(sizes, probabilities, self.chain_count, seed, self.sampler.calls)]
