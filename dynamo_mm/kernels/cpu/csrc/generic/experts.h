// Routed experts: each token's choice, then one pass over the chosen experts for each product.
#pragma once

#include "linear.h"

struct Choice {
  int32_t expert, row;  // its row among the gathered ones, or -1 for another rank's expert
  float factor;
};

// As `Routing.choose`. Not inlined, so that every token rounds through the same instructions.
__attribute__((noinline)) void choose(const Routing& routing, const float* logits, Choice* out) {
  static thread_local Scratch<float> scratch;
  const long count = routing.experts, padded = round_up(count, kLanes);
  float *scores = scratch.get(2 * padded), *ranks = scores + padded;
  const Floats peak = splat(*std::max_element(logits, logits + count));
  Floats total{};
  for (long i = 0; i < count; i += kLanes) {
    const Floats x = load(logits + i, count - i);
    const Floats y = routing.softmax ? exp2((x - peak) * kLog2E) : times_sigmoid(splat(1.f), x);
    total += keep_first(count - i, y, 0.f);
    store(scores + i, y);
  }
  const float share = routing.softmax ? 1 / sum_lanes(total) : 1;
  for (long i = 0; i < count; ++i)
    ranks[i] = routing.favour ? scores[i] * share + routing.favour[i] : logits[i];
  float sum = 1e-20f;
  for (long c = 0; c < routing.chosen; ++c) {
    const int32_t best = std::max_element(ranks, ranks + count) - ranks;
    out[c] = {best, -1, scores[best] * share};
    sum += out[c].factor, ranks[best] = -INFINITY;
  }
  const float scale = routing.normalized ? routing.scale / sum : routing.scale;
  for (long c = 0; c < routing.chosen; ++c)
    out[c].factor *= routing.factors ? scale * routing.factors[out[c].expert] : scale;
}

// All of their tasks in one round, so that small experts still keep every thread busy.
inline void multiply_all(const std::vector<LinearJob>& jobs, long threads) {
  std::vector<long> starts{0};
  for (const LinearJob& job : jobs) starts.push_back(starts.back() + LinearWorker(job).tasks());
  auto work = [&, index = -1l, worker = std::optional<LinearWorker>()](long task) mutable {
    if (index < 0 || task < starts[index] || task >= starts[index + 1]) {
      index = std::upper_bound(starts.begin(), starts.end(), task) - starts.begin() - 1;
      worker.emplace(jobs[index]);
    }
    (*worker)(task - starts[index]);
  };
  parallel_for(starts.back(), threads, work);
}

void experts(const ExpertsJob& job) {
  constexpr long kTaskTokens = 16;
  const Routing& routing = job.routing;
  const long hidden = job.ups[0].inputs, inner = job.ups[0].outputs, chosen = routing.chosen;
  std::vector<Choice> choices(job.tokens * chosen);
  auto each_token = [&](auto&& use) {
    parallel_for(ceil_div(job.tokens, kTaskTokens), job.threads, [&](long task) {
      for (long t = task * kTaskTokens; t < std::min(job.tokens, (task + 1) * kTaskTokens); ++t)
        use(t, &choices[t * chosen]);
    });
  };
  each_token([&](long t, Choice* own) { choose(routing, job.logits + t * routing.experts, own); });

  auto is_here = [&](const Choice& c) {
    return c.expert >= job.first && c.expert < job.first + job.count;
  };
  std::vector<long> starts(job.count + 1);
  for (const Choice& choice : choices)
    if (is_here(choice)) ++starts[choice.expert - job.first + 1];
  for (long e = 0; e < job.count; ++e) starts[e + 1] += starts[e];
  std::vector<long> next = starts;
  for (Choice& choice : choices)
    if (is_here(choice)) choice.row = next[choice.expert - job.first]++;

  // An expert's results replace its inputs.
  static thread_local Scratch<bf16> scratch;
  bf16 *rows = scratch.get(starts.back() * (hidden + inner)), *wide = rows + starts.back() * hidden;
  each_token([&](long t, const Choice* own) {
    for (const Choice* c = own; c < own + chosen; ++c) {
      const float factor = routing.scales_inputs ? c->factor : 1;
      for (long i = 0; c->row >= 0 && i < hidden; i += kLanes)
        store(rows + c->row * hidden + i, load(job.x + t * hidden + i, hidden - i) * factor,
              hidden - i);
    }
  });
  std::vector<LinearJob> ups, downs;
  for (long e = 0; e < job.count; ++e)
    if (const long count = starts[e + 1] - starts[e]) {
      bf16 *narrow = rows + starts[e] * hidden, *middle = wide + starts[e] * inner;
      ups.push_back({job.ups[e], nullptr, job.activation, {}, nullptr, 0, narrow, count, middle});
      downs.push_back({job.downs[e], nullptr, kNone, {}, nullptr, 0, middle, count, narrow});
    }
  multiply_all(ups, job.threads);
  multiply_all(downs, job.threads);

  each_token([&](long t, const Choice* own) {
    for (long i = 0; i < hidden; i += kLanes) {
      bf16* out = job.out + t * hidden + i;
      Floats sum = job.accumulate ? load(out, hidden - i) : Floats{};
      for (const Choice* c = own; c < own + chosen; ++c)
        if (c->row >= 0)
          sum = dot(sum, load(rows + c->row * hidden + i, hidden - i),
                    splat(routing.scales_inputs ? 1.f : c->factor));
      store(out, sum, hidden - i);
    }
  });
}
