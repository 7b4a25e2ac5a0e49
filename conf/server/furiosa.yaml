name: furiosa
