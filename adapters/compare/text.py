"""The text on which formats are compared by default: prose, a worked sum, code and a dialogue."""

TEXT = """\
The ferry left the harbour at six, before the bakery had opened. Most of the passengers were asleep, but a girl in a \
yellow coat stood at the rail and counted the lights on the shore. When the last one had gone, she went inside, bought \
a cup of tea, and began a letter to her grandmother, who had never seen the sea.

A lake freezes from the top because water is densest at about four degrees Celsius. In autumn the surface cools and \
sinks, until the whole lake has reached that temperature. Colder water is lighter, so it stays on top and turns to \
ice. The ice then slows the loss of heat, and fish can live below it through the winter.

Question: A shop sells pencils in boxes of 12. Maria buys 7 boxes and gives 29 pencils to her class. She shares the \
rest equally among 5 friends. How many does each friend get?
Answer: She buys 7 * 12 = 84 pencils. After giving 29 away she has 84 - 29 = 55. Each friend gets 55 / 5 = 11 pencils.

def count_words(lines):
    counts = {}
    for line in lines:
        for word in line.lower().split():
            counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: item[1], reverse=True)

User: My bread always comes out flat and heavy. What am I doing wrong?
Assistant: The yeast may be too old, or the water too hot for it. Stir a spoonful into warm water with a little sugar, \
and wait ten minutes. If it foams, the yeast is fine, and the dough probably needs more time to rise.
"""
