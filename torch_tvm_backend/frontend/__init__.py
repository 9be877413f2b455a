"""All that faces Dynamo and AOTAutograd."""
