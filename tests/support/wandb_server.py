"""As much of W&B's server, on the loopback, as the real client needs to start, resume and sync a run."""

import gzip
import http.server
import json


class Server(http.server.ThreadingHTTPServer):
    """`histories` has each run's rows by its id, and `requests` the path of every request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.histories, self.groups, self.requests, self.refuses = {}, {}, [], False

    def query(self, text, variables):
        name = variables.get("name")
        if "upsertBucket" in text:
            if name:
                self.histories.setdefault(name, [])
                self.groups[name] = variables.get("groupName") or self.groups.get(name)
            project = {"id": "1", "name": "galore-fp8", "entity": {"id": "1", "name": "me"}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if "historyTail" in text and name in self.histories:
            rows = self.histories[name]
            bucket = {
                "id": name, "name": name, "config": "{}", "wandbConfig": '{"t": 1}', "eventsTail": "[]",
                "historyLineCount": len(rows), "historyTail": json.dumps(list(map(json.dumps, rows[-1:]))),
                "summaryMetrics": json.dumps(rows[-1] if rows else {}),
                "logLineCount": 0, "eventsLineCount": 0,
            }  # fmt: skip
            return {"model": {"bucket": bucket}}
        return {"createRunFiles": {"files": []}} if "createRunFiles" in text else {}

    def stream(self, name, files):
        if history := files.get("wandb-history.jsonl"):
            self.histories[name][history["offset"] :] = map(json.loads, history["content"])


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        answer = {}
        if self.path.endswith("/graphql"):
            request = json.loads(body)
            answer = {"data": self.server.query(request["query"], request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            self.server.stream(self.path.split("/")[-2], json.loads(body).get("files") or {})
        self.send_response(401 if self.server.refuses else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_request(self, *_):
        self.server.requests.append(self.path)
