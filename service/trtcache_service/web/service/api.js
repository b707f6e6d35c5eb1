// Sends requests to the service. Every failure is thrown as a Problem, except that of an aborted request.

import { Problem } from "./problem.js";
import { askForToken, token } from "./token.js";

// Makes an API path relative to the page, because a reverse proxy may put the service under a path prefix.
export const relative = (path) => `.${path}`;

export function request(path, { headers, ...options } = {}) {
  return withToken(async (authorization) => {
    const response = await reaching(fetch(relative(path), { ...options, headers: { ...headers, ...authorization } }));
    if (!response.ok) throw Problem.ofAnswer(response.status, await reaching(response.text()));
    return response;
  });
}

export async function getText(path, signal) {
  return reaching((await request(path, { signal })).text());
}

export async function getJson(path, signal) {
  return JSON.parse(await getText(path, signal));
}

// Sends a JSON body, if there is one, and resolves to the JSON response or to null.
export async function sendJson(method, path, body, { headers, signal } = {}) {
  const content = body && { body: JSON.stringify(body), headers: { ...headers, "Content-Type": "application/json" } };
  const text = await reaching((await request(path, { method, headers, signal, ...content })).text());
  return text ? JSON.parse(text) : null;
}

// Posts a form or a file, and resolves to the JSON response. It uses XMLHttpRequest because fetch reports no upload
// progress.
export function upload(path, body, signal, onProgress) {
  const send = (authorization) =>
    new Promise((resolve, reject) => {
      signal.throwIfAborted();
      const sender = new XMLHttpRequest();
      sender.open("POST", relative(path));
      for (const header of Object.entries(authorization)) sender.setRequestHeader(...header);
      sender.upload.onprogress = ({ loaded, total }) => onProgress(loaded, total);
      sender.onload = () => {
        if (sender.status < 300) resolve(sender.responseText);
        else reject(Problem.ofAnswer(sender.status, sender.responseText));
      };
      sender.onerror = () => reject(Problem.unreachable());
      sender.onabort = () => reject(signal.reason);
      signal.addEventListener("abort", () => sender.abort());
      sender.send(body);
    });
  return withToken(send).then(JSON.parse);
}

// Awaits `promise`, and turns a network failure, which browsers report as a TypeError, into a Problem.
export async function reaching(promise) {
  try {
    return await promise;
  } catch (error) {
    throw error instanceof TypeError ? Problem.unreachable() : error;
  }
}

// Calls `send` with the Authorization header. If the token is missing or invalid, it asks the user for one and retries.
async function withToken(send) {
  for (;;) {
    const used = token();
    try {
      return await send(used ? { Authorization: `Bearer ${used}` } : {});
    } catch (error) {
      if (error.members?.code !== "unauthorized") throw error;
      const reason = used ? error.message : "This service needs a token. `trtcache token create` makes one.";
      if (token() === used && !(await askForToken(reason))) throw error;
    }
  }
}
