// Sends fetch() through the sandbox's proxy on a Node that is too old to know NODE_USE_ENV_PROXY (before 22.21 and 24).
// Nothing is loaded until the first fetch, so other programs start no slower.
"use strict";
const [major, minor] = process.versions.node.split(".").map(Number);
const DISPATCHER = Symbol.for("undici.globalDispatcher.1");

function connect({ hostname, port, protocol, servername }, done) {
  const host = hostname.replace(/^\[|\]$/g, "");
  const isSecure = protocol === "https:";
  port = Number(port) || (isSecure ? 443 : 80);
  let isDone = false;
  const finish = (error, socket) => isDone || ((isDone = true), done(error, socket));
  const ready = (socket) => {
    if (!isSecure) return finish(null, socket);
    servername ||= require("net").isIP(host) ? undefined : host;
    const secure = require("tls").connect({ socket, host, servername, ALPNProtocols: ["http/1.1"] });
    secure.on("error", finish).on("secureConnect", () => finish(null, secure));
  };
  if (!process.env.https_proxy || (process.env.no_proxy || "").split(",").includes(host)) {
    const socket = require("net").connect({ host, port });
    return socket.on("error", finish).on("connect", () => ready(socket));
  }
  const proxy = new URL(process.env.https_proxy);
  const path = host.includes(":") ? `[${host}]:${port}` : `${host}:${port}`;
  const headers = { host: path };
  if (proxy.username) headers["proxy-authorization"] = `Basic ${btoa(`${proxy.username}:${proxy.password}`)}`;
  require("http")
    .request({ host: proxy.hostname, port: proxy.port, method: "CONNECT", path, headers, agent: false })
    .on("error", finish)
    .on("connect", (reply, socket) => {
      if (reply.statusCode === 200) return ready(socket);
      socket.destroy();
      finish(new Error(`${reply.statusCode} ${reply.statusMessage}`));
    })
    .end();
}

if (globalThis.fetch && major < 24 && !(major === 22 && minor >= 21)) {
  const plainFetch = globalThis.fetch;
  let isSetUp = false;
  globalThis.fetch = function fetch(...args) {
    if (!isSetUp) {
      isSetUp = true;
      new Headers(); // loads Node's copy of undici, whose Agent class is reachable only through its first instance
      const first = globalThis[DISPATCHER];
      if (first?.constructor.name === "Agent") globalThis[DISPATCHER] = new first.constructor({ connect });
    }
    return plainFetch(...args);
  };
}
