// stable-diffusion.cpp's VAE decoders on random weights, with and without ggml_nd_accelerate. A time covers building,
// allocating and computing the graph. It fails unless the bytes are the same.
//
//     race image|wan SIDE FRAMES THREADS ROUNDS

#include "auto_encoder_kl.hpp"
#include "wan.hpp"

#include "ggml_nd.h"

static std::mt19937 generator;

static float noise() {
    return std::uniform_real_distribution<float>(-1, 1)(generator);
}

// One thread is timed by its own use of the CPU, which leaves out the turns of other processes.
static double now(int threads) {
    return threads == 1 ? double(clock())/CLOCKS_PER_SEC : ggml_time_us()/1e6;
}

// Scaled so that activations neither fade nor overflow.
static void randomize(ggml_tensor * x, bool is_norm) {
    std::vector<float> values(ggml_nelements(x));
    std::generate(values.begin(), values.end(), [&] { return is_norm ? 1 + noise()/4 : noise()/32; });
    if (x->type == GGML_TYPE_F16) {
        ggml_fp32_to_fp16_row(values.data(), (ggml_fp16_t *) x->data, values.size());
    } else {
        memcpy(x->data, values.data(), ggml_nbytes(x));
    }
}

template <class Decoder>
struct Racer : Decoder {
    using Decoder::Decoder;

    void race(const std::vector<int64_t> & shape, int threads, int rounds) {
        GGML_ASSERT(this->alloc_params_buffer());
        std::map<std::string, ggml_tensor *> weights;
        this->get_param_tensors(weights, "");
        for (auto [name, x] : weights) {
            randomize(x, ends_with(name, "gamma") || (contains(name, "norm") && ends_with(name, "weight")));
        }
        sd::Tensor<float> latent(shape), first;
        std::generate(latent.data(), latent.data() + latent.numel(), noise);

        std::vector<double> seconds[2];
        size_t memory[2] = {};
        for (int turn = 0; turn < 2*rounds; turn++) {
            const double start = now(threads);
            const auto result = GGMLRunner::compute<float>([&] {
                ggml_cgraph * graph = this->build_graph(latent, true);
                if (turn % 2) {
                    ggml_nd_accelerate(graph);
                }
                return graph;
            }, threads, false).value();
            memory[turn % 2] = ggml_gallocr_get_buffer_size(this->compute_allocr, 0);
            this->free_compute_buffer();
            seconds[turn % 2].push_back(now(threads) - start);

            first = turn ? first : result;
            GGML_ASSERT(std::isnormal(result[0]) && memcmp(first.data(), result.data(), sizeof(float)*result.numel()) == 0);
        }
        for (auto & times : seconds) {
            std::sort(times.begin(), times.end());
        }
        const double stock = seconds[0][rounds/2], ours = seconds[1][rounds/2];
        printf("stock %.2f s, %zu MB; ours %.2f s, %zu MB; speed %.2fx\n", stock, memory[0] >> 20, ours, memory[1] >> 20, stock/ours);
    }
};

int main(int argc, char ** argv) {
    GGML_ASSERT(argc == 6);
    const int side = atoi(argv[2]), frames = atoi(argv[3]), threads = atoi(argv[4]), rounds = atoi(argv[5]);
    const String2TensorStorage no_file;
    ggml_backend_t backend = ggml_backend_cpu_init();
    if (strcmp(argv[1], "wan") == 0) {
        Racer<WAN::WanVAERunner>(backend, false, no_file, "", true).race({ side, side, frames, 16 }, threads, rounds);
    } else {
        Racer<AutoEncoderKL>(backend, false, no_file, "", true).race({ side, side, 4, frames }, threads, rounds);
    }
}
