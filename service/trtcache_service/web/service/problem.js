// An error in the service's problem format. `members` holds its `code`, its `detail` and any other fields.

export class Problem extends Error {
  constructor(members) {
    super(members.detail);
    this.members = members;
  }

  // Makes a Problem from an error response, whose body may be a proxy's error page instead of the service's JSON.
  static ofAnswer(status, body) {
    try {
      const members = JSON.parse(body);
      if (typeof members.code === "string" && typeof members.detail === "string") return new Problem(members);
    } catch {
      // The body is not JSON, so fall through to the generic message.
    }
    const detail = `The answer has the status ${status}, and is not one of trtcache's: ${body.slice(0, 300)}`;
    return new Problem({ status, code: `http_${status}`, detail, retryable: status >= 500 });
  }

  static unreachable() {
    const detail = "The service did not answer, or the connection broke. Check that it is running.";
    return new Problem({ code: "unreachable", detail, retryable: true });
  }
}
