"""Three libraries' NUTS, each with its default adaptation, for a NumPyro model.

Each function compiles all that it needs, and returns a run that compiles nothing. A run gives the
sites' ``(chain, draw, ...)`` draws, and the leapfrog steps that each draw took.
"""

import blackjax
import jax
import numpy as np
import numpyro.infer
import nutpie
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import constrain_fn, potential_energy, unconstrain_fn
from nutpie.compiled_pyfunc import from_pyfunc

CHAINS, WARM_UP, DRAWS = 2, 500, 1000  # nutpie chooses its own warm-up.


def flattened(model):
    """The size of an unconstrained position, its log density, and the sites of many positions."""

    def prior_draw():
        trace = numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace()
        sites = [s for s in trace.values() if s["type"] == "sample" and not s["is_observed"]]
        return unconstrain_fn(model, (), {}, {site["name"]: site["value"] for site in sites})

    zeros = jax.tree.map(lambda site: np.zeros(site.shape), jax.eval_shape(prior_draw))
    origin, unravel = ravel_pytree(zeros)
    return (
        len(origin),
        lambda x: -potential_energy(model, (), {}, unravel(x)),
        jax.vmap(lambda x: constrain_fn(model, (), {}, unravel(x), return_deterministic=True)),
    )


def compiled(function, example):
    return jax.jit(function).lower(example).compile()


def stacked(chains):
    return jax.tree.map(lambda *parts: np.stack(parts), *chains)


def in_sequence(chain):
    keys = list(jax.random.split(jax.random.key(0), CHAINS))
    chain = compiled(chain, keys[0])
    return lambda: stacked(map(chain, keys))


def with_numpyro(model):
    def chain(key):
        kernel = numpyro.infer.NUTS(model)
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=WARM_UP, num_samples=DRAWS, progress_bar=False)
        mcmc.run(key, extra_fields=["num_steps"])
        return mcmc.get_samples(), mcmc.get_extra_fields()["num_steps"]

    return in_sequence(chain)


def with_blackjax(model):
    size, log_density, sites = flattened(model)

    def chain(key):
        start, warm_up, draws = jax.random.split(key, 3)
        position = jax.random.uniform(start, (size,), minval=-2, maxval=2)
        adaptation = blackjax.window_adaptation(blackjax.nuts, log_density)
        (state, tuned), _ = adaptation.run(warm_up, position, WARM_UP)
        kernel = blackjax.nuts(log_density, **tuned)

        def draw(state, key):
            state, info = kernel.step(key, state)
            return state, (state.position, info.num_integration_steps)

        positions, steps = jax.lax.scan(draw, state, jax.random.split(draws, DRAWS))[1]
        return sites(positions), steps

    return in_sequence(chain)


def with_nutpie(model):
    size, log_density, sites = flattened(model)

    def joined(x):  # One array comes back from JAX sooner than two.
        return jax.numpy.append(*jax.value_and_grad(log_density)(x))

    def callback(x):
        both = np.asarray(joined(x), float)
        return both[0], both[1:]

    joined, sites = compiled(joined, np.zeros(size)), compiled(sites, np.zeros((DRAWS, size)))
    target = from_pyfunc(
        size, lambda: callback, lambda *_: lambda x: {"x": x}, [np.dtype(float)], [(size,)], ["x"]
    )

    def run():
        options = {"cores": 1, "seed": 0, "save_warmup": False, "progress_bar": False}
        trace = nutpie.sample(target, chains=CHAINS, draws=DRAWS, **options)
        return stacked(map(sites, trace.posterior["x"].values)), trace.sample_stats[
            "n_steps"
        ].values

    return run


RIVALS = {"NumPyro": with_numpyro, "BlackJAX": with_blackjax, "nutpie": with_nutpie}
