// Prints the English speech in a WAV file of 16-bit samples. model.py says how to build it.

#define WHISPER_RUNNER_IMPLEMENTATION
#include "whisper_runner.h"

enum { RATE = 16000, CLIP = 30*RATE, MOST_TOKENS = 448 };

static char error[WHISPER_ERROR_SIZE];

static void require(bool holds, const char * cause) {
    if (!holds) {
        fprintf(stderr, "error: %s\n", cause);
        exit(2);
    }
}

// The channels' mean, interpolated to RATE, and with a clip of silence after it.
static float * read_wav(const char * path, int64_t * count) {
    struct { char name[4]; uint32_t size; } chunk;
    struct { uint16_t kind, channels; uint32_t rate, byte_rate; uint16_t frame_size, bits; } format = { 0, 0, 0, 0, 0, 0 };
    FILE * file = ggml_fopen(path, "rb");
    require(file && fseek(file, 12, SEEK_SET) == 0, "cannot read the WAV file");
    while (require(fread(&chunk, sizeof(chunk), 1, file), "this is no WAV file"), memcmp(chunk.name, "data", 4) != 0) {
        const long next = ftell(file) + chunk.size + chunk.size % 2;
        require(memcmp(chunk.name, "fmt ", 4) != 0 || fread(&format, sizeof(format), 1, file), "this is no WAV file");
        fseek(file, next, SEEK_SET);
    }
    require(format.bits == 16 && format.channels && format.rate, "the WAV file must have 16-bit samples");
    int16_t * samples = (int16_t *) malloc(chunk.size + 1L); // a stream's size may be larger than its data
    require(samples, "not enough memory");
    const int64_t n_frames = (int64_t) fread(samples, 2L*format.channels, chunk.size/2/format.channels, file);
    *count = n_frames ? (n_frames - 1)*RATE/format.rate : 0;
    float * audio = (float *) calloc((size_t) *count + CLIP, sizeof(float));
    require(audio, "not enough memory");
    for (int64_t i = 0; i < *count; i++) {
        const int16_t * frame = samples + i*format.rate/RATE*format.channels;
        const float later = (float) (i*format.rate % RATE)/RATE;
        for (int c = 0; c < format.channels; c++) {
            audio[i] += ((1 - later)*frame[c] + later*frame[format.channels + c])/(32768.0f*format.channels);
        }
    }
    free(samples);
    fclose(file);
    return audio;
}

static void transcribe(const struct whisper_runner * runner, struct whisper_session * session, float * clip) {
    int32_t tokens[] = { 50258, 50259, 50359, 50363 }; // start, English, transcribe, no timestamps
    struct whisper_array audio = { GGML_TYPE_F32, 2, { 1, CLIP }, clip }, fed = { GGML_TYPE_I32, 2, { 1, 4 }, tokens }, logits;
    const struct whisper_request encode = { "encode", 1, &audio }, decode = { "decode", 1, &fed };
    require(whisper_call(session, encode, NULL, error) == 0, error);
    for (int length = 4; length <= MOST_TOKENS; length++) {
        require(whisper_call(session, decode, &logits, error) == 1, error);
        tokens[0] = whisper_best_token(&logits, 0);
        fed.shape[1] = 1;
        if (whisper_is_end_token(runner, tokens[0])) {
            break;
        }
        char text[256];
        const int size = whisper_token_text(runner, tokens[0], false, text, sizeof(text));
        require(size >= 0, "the weights' file has no vocabulary");
        fwrite(text, 1, (size_t) size, stdout);
    }
}

int main(int argc, char ** argv) {
    require(argc == 3 || argc == 4, "usage: transcribe whisper.gguf SPEECH.wav [DEVICE]");
    int64_t count = 0;
    float * audio = read_wav(argv[2], &count);
    struct whisper_runner * runner = whisper_open(argv[1], argc == 4 ? argv[3] : "cpu", error);
    struct whisper_session * session = runner ? whisper_session_new(runner, MOST_TOKENS, 0, error) : NULL;
    require(session, error);
    for (int64_t start = 0; start < count; start += CLIP) {
        transcribe(runner, session, audio + start);
    }
    putchar('\n');
    whisper_session_free(session);
    whisper_close(runner);
    free(audio);
    return 0;
}
