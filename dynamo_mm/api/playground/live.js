// A live session, with the microphone and the camera.
{
  const FRAME_MS = 1000;
  const FRAME_EDGE = 512;
  const SPEECH_RATE = 24000;
  const INSTRUCTIONS = "You are talking aloud with someone. Answer in one or two short sentences.";

  const talk = element("button", "", "Talk");
  const film = element("button", "", "Camera");
  const view = Object.assign(element("video", ""), { id: "camera", muted: true, playsInline: true, hidden: true });
  for (const button of [talk, film]) {
    button.type = "button";
    button.setAttribute("aria-pressed", "false");
  }
  $("settings").prepend(talk, film); // which a phone folds away
  $("attachments").before(view);

  let socket = null;
  let sound = null; // the AudioContext
  let microphone = null;
  let camera = null;
  let playing = null; // the answer's item, when its sound began and ends, and its pieces
  const texts = new Map(); // by item

  const tell = (type, fields = {}) =>
    socket?.readyState === WebSocket.OPEN && socket.send(JSON.stringify({ type, ...fields }));
  const addItem = (part) => tell("conversation.item.create", { item: { type: "message", role: "user", content: [part] } });

  function fail(message) {
    $("failure").textContent = message;
    $("failure").hidden = false;
  }

  function textOf(id, className) {
    if (!texts.has(id)) {
      texts.set(id, element("div", "text"));
      following(() => $("chat").append(element("div", className, texts.get(id))));
    }
    return texts.get(id);
  }

  function play({ item_id: id, delta }) {
    const samples = new Int16Array(Uint8Array.from(atob(delta), (c) => c.charCodeAt(0)).buffer);
    const buffer = sound.createBuffer(1, samples.length, SPEECH_RATE);
    buffer.copyToChannel(Float32Array.from(samples, (value) => value / 32768), 0);
    const at = Math.max(sound.currentTime, playing?.end ?? 0);
    if (playing?.id !== id) playing = { id, seconds: 0, pieces: playing?.end > sound.currentTime ? playing.pieces : [] };
    const piece = new AudioBufferSourceNode(sound, { buffer });
    piece.connect(sound.destination);
    piece.start(at);
    playing.pieces.push(piece);
    playing.seconds += buffer.duration;
    playing.end = at + buffer.duration;
  }

  function hush() {
    if (playing?.end > sound.currentTime) {
      for (const piece of playing.pieces) piece.stop();
      const heard = Math.max(0, playing.seconds - (playing.end - sound.currentTime));
      tell("conversation.item.truncate", { item_id: playing.id, content_index: 0, audio_end_ms: Math.floor(heard * 1000) });
    }
    playing = null;
  }

  const say = (className) => (event) => following(() => textOf(event.item_id, className).append(event.delta));
  const handlers = {
    "input_audio_buffer.speech_started": hush,
    "conversation.item.input_audio_transcription.delta": say("question"),
    "conversation.item.input_audio_transcription.completed": ({ item_id: id, transcript }) => {
      if (transcript) textOf(id, "question").textContent = transcript;
    },
    "conversation.item.input_audio_transcription.failed": ({ error }) => fail(error.message),
    "response.output_text.delta": say("answer"),
    "response.output_audio_transcript.delta": say("answer"),
    "response.output_audio.delta": play,
    "response.done": ({ response }) => response.status === "failed" && fail(response.status_details.error.message),
    error: ({ error }) => fail(error.message),
  };

  function connect() {
    if (socket) return;
    sound = new AudioContext();
    if (![16000, 24000, 44100, 48000].includes(sound.sampleRate)) {
      sound.close();
      sound = new AudioContext({ sampleRate: SPEECH_RATE });
    }
    const address = new URL("v1/realtime", location.href.replace(/^http/, "ws"));
    const chats = tasks.get($("model").value) === "generate";
    address.search = new URLSearchParams(chats ? { model: $("model").value } : { intent: "transcription" });
    // A browser's WebSocket can send no headers.
    const key = sessionStorage.getItem("key");
    const own = (socket = new WebSocket(address, ["realtime", ...(key ? [`openai-insecure-api-key.${encodeURIComponent(key)}`] : [])]));
    own.onopen = () => {
      const transcription = [...tasks.values()].includes("transcribe") ? {} : null;
      const input = { format: { type: "audio/pcm", rate: sound.sampleRate }, transcription };
      const wishes = { instructions: INSTRUCTIONS, temperature: Number($("temperature").value), max_output_tokens: 128 };
      tell("session.update", { session: { ...(chats ? wishes : {}), audio: { input } } });
    };
    own.onmessage = ({ data }) => {
      const event = JSON.parse(data);
      if (socket === own) handlers[event.type]?.(event);
    };
    own.onclose = () => {
      if (socket !== own) return;
      if ($("failure").hidden) fail("The live session has ended.");
      hangUp();
    };
  }

  function listen(stream) {
    // An AudioWorklet would need a script of its own, which the page's policy forbids.
    const tap = sound.createScriptProcessor(2048, 1, 1);
    tap.onaudioprocess = ({ inputBuffer }) => {
      if (microphone !== stream) return tap.disconnect();
      const samples = Int16Array.from(inputBuffer.getChannelData(0), (value) => Math.max(-1, Math.min(1, value)) * 32767);
      tell("input_audio_buffer.append", { audio: btoa(String.fromCharCode(...new Uint8Array(samples.buffer))) });
    };
    sound.createMediaStreamSource(stream).connect(tap).connect(sound.destination);
  }

  async function watch(stream) {
    view.srcObject = stream;
    await view.play().catch(() => {});
    const canvas = document.createElement("canvas");
    for (; camera === stream; await pause(FRAME_MS)) {
      if (!view.videoWidth || socket.bufferedAmount) continue;
      const scale = Math.min(1, FRAME_EDGE / Math.max(view.videoWidth, view.videoHeight));
      [canvas.width, canvas.height] = [view.videoWidth * scale, view.videoHeight * scale];
      canvas.getContext("2d").drawImage(view, 0, 0, canvas.width, canvas.height);
      addItem({ type: "input_image", image_url: canvas.toDataURL("image/jpeg", 0.8), detail: "low" });
    }
  }

  function stopTracks(stream) {
    for (const track of stream?.getTracks() ?? []) track.stop();
    return null;
  }

  function showState() {
    talk.setAttribute("aria-pressed", Boolean(microphone));
    film.setAttribute("aria-pressed", Boolean(camera));
    view.hidden = !camera;
    if (microphone || camera || !socket) return;
    socket.close();
    sound.close();
    socket = playing = null;
    texts.clear();
  }

  function hangUp() {
    microphone = stopTracks(microphone);
    camera = stopTracks(camera);
    showState();
  }

  async function open(button, wanted, use) {
    forgetFailure();
    if (!navigator.mediaDevices) return fail("A browser gives its microphone and camera only to localhost or HTTPS.");
    button.disabled = true;
    try {
      const stream = await navigator.mediaDevices.getUserMedia(wanted);
      connect();
      use(stream);
    } catch (error) {
      fail(`The ${wanted.audio ? "microphone" : "camera"} cannot be used: ${error.message}`);
    }
    button.disabled = false;
    button.focus();
  }

  talk.onclick = async () => {
    if (microphone) microphone = stopTracks(microphone);
    else await open(talk, { audio: { echoCancellation: true } }, (stream) => listen((microphone = stream)));
    showState();
  };
  film.onclick = async () => {
    if (camera) camera = stopTracks(camera);
    else await open(film, { video: true }, (stream) => watch((camera = stream)));
    showState();
  };
  $("new-chat").addEventListener("click", hangUp);
  $("model").addEventListener("change", hangUp);

  // While the session lasts, what is typed goes to it, so that it too can be about the camera.
  document.addEventListener(
    "submit",
    (event) => {
      const text = $("question").value.trim();
      if (!socket || event.target !== $("composer") || attachments.length || !text) return;
      event.preventDefault();
      event.stopPropagation();
      hush();
      textOf(crypto.randomUUID(), "question").append(text);
      $("question").value = "";
      addItem({ type: "input_text", text });
      tell("response.create");
    },
    true,
  );
}
