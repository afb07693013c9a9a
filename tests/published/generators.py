"""Cells that draw, or that read what they wrote."""

import rnnx
from rnnx import nn
from rnnx.nn import functional as F


class VRNN(nn.Cell):
    """Chung et al., 2015. Its output is the reconstruction, and then the step's divergence from the prior."""

    def __init__(self, inputs, hidden, latent):
        super().__init__(state_size=hidden, output_size=inputs + 1)
        self.of_x = nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU())
        self.of_z = nn.Sequential(nn.Linear(latent, hidden), nn.ReLU())
        self.prior, self.posterior = nn.Linear(hidden, 2 * latent), nn.Linear(2 * hidden, 2 * latent)
        self.decoder, self.gru = nn.Linear(2 * hidden, inputs), nn.GRUCell(2 * hidden, hidden)

    def forward(self, x, h):
        x = self.of_x(x)
        prior_mean, prior_log_var = self.prior(h).chunk(2, 1)
        mean, log_var = self.posterior(rnnx.cat([x, h], 1)).chunk(2, 1)
        z = self.of_z(mean + rnnx.randn_like(mean) * rnnx.exp(0.5 * log_var))
        terms = prior_log_var - log_var + (log_var.exp() + (mean - prior_mean) ** 2) / prior_log_var.exp() - 1
        output = rnnx.cat([self.decoder(rnnx.cat([z, h], 1)), 0.5 * terms.sum(1, keepdim=True)], 1)
        return output, self.gru(rnnx.cat([x, z], 1), h)


class RSSM(nn.Cell):
    """Hafner et al., 2021: DreamerV2's latent is several categorical samples, with straight-through gradients."""

    def __init__(self, inputs, hidden, variables, classes):
        super().__init__(state_size=(hidden, (variables, classes)))
        self.gru = nn.GRUCell(variables * classes, hidden)
        self.posterior = nn.Linear(hidden + inputs, variables * classes)

    def forward(self, x, state):
        h, z = state
        h = self.gru(z.flatten(1), h)
        logits = self.posterior(rnnx.cat([h, x], -1)).view_as(z)
        gumbel = -rnnx.log(-rnnx.log(rnnx.rand_like(logits)))
        chances = logits.softmax(-1)
        return h, F.one_hot((logits + gumbel).argmax(-1), z.size(-1)).float() + chances - chances.detach()


class ScheduledSampling(nn.Cell):
    """Bengio et al., 2015. A coin decides between the true token and a sample of the last prediction."""

    def __init__(self, words, hidden, truth=0.5):
        super().__init__(state_size=(words, hidden))
        self.embedding, self.gru = nn.Embedding(words, hidden), nn.GRUCell(hidden, hidden)
        self.out, self.truth = nn.Linear(hidden, words), truth

    def forward(self, token, state):
        logits, h = state
        own = rnnx.multinomial(F.softmax(logits, dim=-1), 1).squeeze(1)
        token = rnnx.where(rnnx.rand(token.size(0), device=token.device) < self.truth, token, own)
        h = self.gru(self.embedding(token), h)
        return self.out(h), h


class Greedy(nn.Cell):
    """Sutskever et al., 2014, with a beam of one. The last word's id is a part of the state."""

    def __init__(self, inputs, words, hidden):
        super().__init__(state_size=(1, hidden, hidden), output_size=words)
        self.embedding, self.lstm = nn.Embedding(words, hidden), nn.LSTMCell(inputs + hidden, hidden)

    def forward(self, x, state):
        word, h, c = state
        h, c = self.lstm(rnnx.cat([x, self.embedding(word.squeeze(1).long())], 1), (h, c))
        logits = F.linear(h, self.embedding.weight)
        return F.log_softmax(logits, dim=1), (logits.argmax(dim=1, keepdim=True).float(), h, c)


class RTRBM(nn.Cell):
    """Sutskever et al., 2009. Its output is the visible units' chances after one round of Gibbs sampling."""

    def __init__(self, visible, hidden):
        super().__init__(state_size=hidden, output_size=visible)
        self.weight = nn.Parameter(rnnx.randn(hidden, visible) / visible**0.5)
        self.hidden_bias, self.visible_bias = nn.Linear(hidden, hidden), nn.Linear(hidden, visible)

    def forward(self, v, before):
        chances = rnnx.sigmoid(F.linear(v, self.weight) + self.hidden_bias(before))
        return rnnx.sigmoid(rnnx.mm(rnnx.bernoulli(chances), self.weight) + self.visible_bias(before)), chances


class Captioner(nn.Cell):
    """Mao et al., 2015: the multimodal RNN. A step is a dict of a token and an image's features."""

    def __init__(self, features, words, hidden):
        super().__init__(state_size=hidden, output_size=words)
        self.embedding, self.wh = nn.Embedding(words, hidden), nn.Linear(hidden, hidden)
        self.multimodal, self.out = nn.Linear(2 * hidden + features, hidden), nn.Linear(hidden, words)

    def forward(self, x, h):
        word = self.embedding(x["tokens"])
        h = F.relu(self.wh(h) + word)
        return self.out(1.7159 * rnnx.tanh(2 / 3 * self.multimodal(rnnx.cat([word, h, x["features"]], -1)))), h
