// Conversations are kept in this browser, with their files. A tab remembers which one it shows.
// "titles" has a row for each, and "turns" has its questions and answers, by [chat, time, half].
const [QUESTION, ANSWER] = [0, 1];
const TITLE_LENGTH = 80;

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
const turnsOf = (...start) => IDBKeyRange.bound(start, [...start, []]);
const shownChat = () => Number(sessionStorage.getItem("chat"));

const database = (async () => {
  const opening = indexedDB.open("dynamo-mm", 1);
  opening.onupgradeneeded = () => {
    opening.result.createObjectStore("titles", { keyPath: "chat" });
    opening.result.createObjectStore("turns");
  };
  return outcome(opening);
})();

// A browser may have no room, or allow no storage. The page then works on, and says so.
async function kept(work) {
  const report = () => ($("not-kept").hidden = false);
  try {
    const transaction = (await database).transaction(["titles", "turns"], "readwrite");
    transaction.onabort = report;
    return await outcome(work(transaction.objectStore("titles"), transaction.objectStore("turns")));
  } catch {
    report();
  }
}

// Gives what keeps the turn's answer as it grows, and what forgets the turn.
function keepQuestion(question) {
  if (!shownChat()) sessionStorage.setItem("chat", Date.now());
  const [chat, time, isFirst] = [shownChat(), Date.now(), !messages.length];
  const title = (question.typed.trim() || question.files[0].name).slice(0, TITLE_LENGTH);
  kept((titles, turns) => {
    if (isFirst) titles.put({ chat, title });
    return turns.put({ ...question, time }, [chat, time, QUESTION]);
  }).then(showChats);
  return {
    keepAnswer: (answer) =>
      chat === shownChat() && kept((_, turns) => turns.put(answer, [chat, time, ANSWER])),
    forget: () => (isFirst ? forgetChat(chat) : forgetTurn(chat, time)),
  };
}

const forgetTurn = (chat, time) => kept((_, turns) => turns.delete(turnsOf(chat, time)));

async function forgetChat(chat) {
  await kept((titles, turns) => turns.delete(turnsOf(chat)) && titles.delete(chat));
  showChats();
}

async function openChat(chat) {
  clearChat();
  sessionStorage.setItem("chat", chat);
  showChats();
  const halves = (await kept((_, turns) => turns.getAll(turnsOf(chat)))) ?? [];
  if (chat !== shownChat() || $("chat").children.length) return;
  for (const [at, { asked, typed, files, time }] of halves.entries()) {
    if (!asked) continue;
    if (halves[at + 1]?.reply?.content) {
      showKeptTurn(halves[at], halves[at + 1]);
    } else if (!halves.slice(at + 1).some((half) => half.asked)) {
      // No answer had begun, so it goes back to the composer.
      $("question").value = typed;
      attach(files);
      at ? forgetTurn(chat, time) : forgetChat(chat);
    }
  }
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function showKeptTurn({ asked, typed, files }, { reply, reasoning, figures, ending }) {
  const media = files.map((file) => ({ file, url: URL.createObjectURL(file) }));
  const [, answer] = showTurn(typed, media);
  const [thought, text] = answer.children;
  thought.textContent = reasoning ?? "";
  if (typeof asked.content === "string") text.textContent = reply.content;
  else markdown(text)(reply.content.trimStart());
  if (figures) answer.append(trace(...figures));
  if (ending) answer.append(element("div", "stopped", ending));
  remember(asked, reply, media);
}

async function showChats() {
  const rows = ((await kept((titles) => titles.getAll())) ?? []).reverse().map(({ chat, title }) => {
    const [open, remove] = [element("button", "open", title), element("button", "", "×")];
    open.ariaCurrent = String(chat === shownChat());
    open.onclick = () => chat === shownChat() || openChat(chat);
    remove.ariaLabel = `Delete ${title}`;
    remove.onclick = () => {
      if (chat === shownChat()) openChat(0);
      forgetChat(chat);
    };
    return element("div", "", open, remove);
  });
  $("chats").replaceChildren(...rows);
}

$("new-chat").onclick = () => openChat(0);
openChat(shownChat());
