import jax
import jax.numpy as jnp
import optax


def trained(qat, x, target, steps, rate=1e-2):
    optimizer = optax.adam(rate)

    @jax.jit
    def step(params, state, moments):
        def loss(params):
            outputs, changed = qat.apply(params, state, x, train=True)
            return jnp.square(outputs - target).mean(), changed

        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        with jax.numpy_dtype_promotion("standard"):
            updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), state, moments, value

    params, state, moments, losses = qat.params, qat.state, optimizer.init(qat.params), []
    for _ in range(steps):
        params, state, moments, value = step(params, state, moments)
        losses.append(float(value))
    return params, state, losses
