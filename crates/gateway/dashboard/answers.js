// Converts an answer that the user typed into JSON.

/**
 * Input is a string unless it starts like JSON. Throws an error that says what is wrong, and where.
 * @param {string} typed
 * @param {{type?: string} | null} schema
 * @returns {{json: string, isText: boolean}}
 */
export function readAnswer(typed, schema) {
  const text = typed.trim();
  if (!text) throw new Error("Type an answer first.");
  const asText = { json: JSON.stringify(text), isText: true };
  try {
    const isString = typeof JSON.parse(typed) === "string";
    return schema?.type === "string" && !isString ? asText : { json: text, isText: isString };
  } catch (error) {
    if (schema?.type === "string" || !/^[[{"]/.test(text)) return asText;
    throw new Error(`The answer has to be JSON or plain text. ${error.message}`);
  }
}
